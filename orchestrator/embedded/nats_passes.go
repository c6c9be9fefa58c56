package embedded

import (
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"net"
	"sync"

	"github.com/nats-io/nats-server/v2/server"
)

// passes says what each connection may do.
type passes struct {
	own    string
	issued sync.Map // of *server.Permissions, each good for one login
}

// Check implements server.Authentication.
func (p *passes) Check(c server.ClientAuthentication) bool {
	pass := c.GetOpts().Token
	if subtle.ConstantTimeCompare([]byte(pass), []byte(p.own)) == 1 {
		return true
	}
	rights, ok := p.issued.LoadAndDelete(pass)
	if ok {
		c.RegisterUser(&server.User{Permissions: rights.(*server.Permissions)})
	}
	return ok
}

// Admit returns a pipe to the server, and the token for one login with just these rights.
func (n *NATS) Admit(publish, subscribe []string) (pipe net.Conn, pass string, err error) {
	if len(publish) == 0 || len(subscribe) == 0 {
		return nil, "", errors.New("NATS would take an empty list of rights for all rights")
	}
	if pipe, err = n.server.InProcessConn(); err != nil {
		return nil, "", err
	}
	pass = rand.Text()
	n.passes.issued.Store(pass, &server.Permissions{
		Publish: &server.SubjectPermission{Allow: publish}, Subscribe: &server.SubjectPermission{Allow: subscribe},
	})
	return admitted{pipe, n.passes, pass}, pass, nil
}

// admitted is a pipe whose pass ends with it.
type admitted struct {
	net.Conn
	passes *passes
	pass   string
}

func (a admitted) Close() error {
	a.passes.issued.Delete(a.pass)
	return a.Conn.Close()
}
