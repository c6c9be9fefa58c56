package egress

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func policyOf(t *testing.T, private, named string) (policy Policy) {
	for entry := range strings.FieldsSeq(private) {
		if err := policy.AllowPrivate(entry); err != nil {
			t.Fatal(err)
		}
	}
	for entry := range strings.FieldsSeq(named) {
		d, _ := tasks.ParseDestination(entry)
		policy.TrustJob([]tasks.Destination{d})
	}
	return policy
}

func TestProxyReachesOnlyWhatIsGranted(t *testing.T) {
	const byJob, byOperator = "network.allow", "--allow-private"
	type row struct{ allow, private, named, to, want string } // want is what is dialled, or the advice
	rows := []row{
		{"example.com", "", "", "example.com:81", publicAddress + ":81"},
		{"example.com:443", "", "", "EXAMPLE.com.:443", publicAddress + ":443"},
		{"example.com:443", "", "", "example.com:80", byJob},
		{"example.com", "", "", "a.example.com:80", byJob},
		{"example.com", "", "", publicAddress + ":80", byJob},
		{"*.example.com", "", "", "a.example.com:80", publicAddress + ":80"},
		{"*.example.com", "", "", "example.com:80", byJob},
		{"*.example.com", "", "", "aexample.com:80", byJob},
		{"*", "", "", publicAddress + ":80", publicAddress + ":80"},
		{"*", "", "", ownAddress + ":80", byOperator},
		{"*", "10.0.0.0/8", "", "10.1.2.3:80", byJob},
		{"*", "10.0.0.0/8", "", "inside.example:80", "10.1.2.3:80"},
		{"*", "10.0.0.0/8:443", "", "inside.example:80", byOperator},
		{"inside.example", "inside.example:80", "", "inside.example:80", "10.1.2.3:80"},
		{"inside.example", "", "inside.example", "inside.example:80", byOperator},
		{"fd00::1", "[fd00::]/8:80", "", "[fd00::1]:80", "[fd00::1]:80"},
		{"10.1.2.3", "", "10.1.2.3:80", "10.1.2.3:80", "10.1.2.3:80"},
		{"10.1.2.3", "", "10.1.2.3:80", "10.1.2.3:81", byOperator},
		{"localhost", "127.0.0.1", "", "localhost:80", "127.0.0.1:80"},
		{"127.0.0.1", "localhost", "", "127.0.0.1:80", "127.0.0.1:80"},
		{"169.254.0.7", "", "169.254.0.7", "169.254.0.7:80", byOperator},
		// What the job grants its grader is not the agent's, under any name.
		{"*", "", "127.0.0.1:80", "loop.example:80", byOperator},
		{"*", "", ownAddress, ownAddress + ":80", byOperator},
		{"build", "", "", "example.com:80", publicAddress + ":80"},
		{"build", "10.1.2.3", "", "10.1.2.3:80", "10.1.2.3:80"},
		{"build", "", "localhost:80", "localhost:80", "127.0.0.1:80"},
	}
	for host := range strings.FieldsSeq(`localhost 127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.7 100.64.0.1
		224.0.0.1 255.255.255.255 [::] [::1] [fe80::1] [fd00::1] [fec0::1] [ff02::1] [::ffff:10.0.0.1] [::10.0.0.1] [64:ff9b::7f00:1] [64:ff9b:1::1] [2002:a00:1::]`) {
		rows = append(rows, row{"*", "", "", host + ":80", byJob}, row{host, "", "", host + ":80", byOperator}, row{"build", "", "", host + ":80", byOperator})
	}
	for host := range strings.FieldsSeq("inside mixed loop self nat64 link") {
		for _, allow := range []string{"*", "*.example", "build"} {
			rows = append(rows, row{allow, "", "", host + ".example:80", byOperator})
		}
	}
	for _, c := range rows {
		for _, request := range []string{get("http://" + c.to + "/"), tunnelled(c.to)} {
			t.Run(fmt.Sprint(c, request[:3]), func(t *testing.T) {
				w := newWorld(t, policyOf(t, c.private, c.named), hello())
				var s *Session
				if c.allow == "build" {
					s, _ = w.OpenBuild(t.Context(), w)
					defer s.Close()
				} else {
					s = w.open(Grant{Allow: []string{c.allow}})
				}
				answer := w.exchange(s.Env["HTTPS_PROXY"], request)
				dialled, looked := w.seen(&w.dialled), w.seen(&w.looked)
				if c.want != byJob && c.want != byOperator {
					if dialled != c.want || !strings.Contains(answer, "hello") || strings.Contains(looked, " ") {
						t.Errorf("looked up %q, dialled %q, got %s", looked, dialled, answer)
					}
				} else if dialled != "" || c.want == byJob && looked != "" || !strings.HasPrefix(answer, "HTTP/1.1 403") || !strings.Contains(answer, c.want) {
					t.Errorf("looked up %q, dialled %q, got %s", looked, dialled, answer)
				}
			})
		}
	}
}

func TestProxyRefusesBadRequests(t *testing.T) {
	w := newWorld(t, Policy{}, hello())
	proxy := w.open(Grant{Allow: []string{"*"}}).Env["http_proxy"]
	for _, request := range []string{
		get("/"), get("ftp://example.com/"), get("http://2130706433/"), get("http://0x7f000001/"), get("http://127.1/"), get("http://*/"),
		tunnelled("example.com:0"), tunnelled("[fe80::1%25lo]:80"), "\x16\x03\x01\r\n\r\n",
	} {
		if answer := w.exchange(proxy, request); !strings.HasPrefix(answer, "HTTP/1.1 400") {
			t.Errorf("%q: %s", request, answer)
		}
	}
	w.exchange(proxy, get("http://example.com/"+strings.Repeat("a", 2*maxHeaderBytes)))
	if reached := w.seen(&w.looked) + w.seen(&w.dialled); reached != "" {
		t.Errorf("reached %s", reached)
	}
	for _, entry := range []string{"", "*", "http://a", "10.0.0.0/33", "a.example/8", "10.0.0.0/8:0"} {
		if new(Policy).AllowPrivate(entry) == nil {
			t.Errorf("--allow-private took %q", entry)
		}
	}
}

func TestProxyEndsIdleConnections(t *testing.T) {
	w := newWorld(t, Policy{}, hello())
	w.idle = 200 * time.Millisecond
	proxy := w.open(Grant{Allow: []string{"*"}}).Env["http_proxy"]
	w.exchange(proxy, "GET http://exam")
	w.exchange(proxy, "CONNECT example.com:80 HTTP/1.1\r\n\r\n")
}

func TestConnectionsBeyondTheBoundWait(t *testing.T) {
	w := newWorld(t, Policy{}, hello())
	s := w.open(Grant{Allow: []string{"*"}})
	for range maxConnections {
		s.slots <- struct{}{}
	}
	conn, err := net.Dial("tcp", strings.TrimPrefix(w.real(s.Env["http_proxy"]), "http://"))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_, _ = io.WriteString(conn, get("http://example.com/"))
	_ = conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	if n, _ := conn.Read(make([]byte, 1)); n > 0 {
		t.Fatal("it was served beyond the bound")
	}
	<-s.slots
	_ = conn.SetReadDeadline(time.Time{})
	if answer, _ := io.ReadAll(conn); !strings.Contains(string(answer), "hello") {
		t.Errorf("got %s", answer)
	}
}

func TestHostLoopback(t *testing.T) {
	w := newWorld(t, policyOf(t, "", "localhost:8000 127.0.0.1"), hello())
	s := w.open(Grant{Allow: []string{"localhost:8000", "127.0.0.1", "localhost:9000"}})
	if got := s.Env["no_proxy"]; got != "localhost,::1" {
		t.Errorf("no_proxy is %s", got)
	}
	granted, withheld := w.exchange("127.0.0.1:8000", get("/")), w.exchange("127.0.0.1:9000", get("/"))
	if !strings.Contains(granted, "hello") || withheld != "" || w.seen(&w.dialled) != "127.0.0.1:8000" {
		t.Errorf("got %q and %q, having dialled %s", granted, withheld, w.seen(&w.dialled))
	}
}

func TestUpstreamProxy(t *testing.T) {
	w := newWorld(t, Policy{}, httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, rest, _ := http.NewResponseController(w).Hijack()
		defer func() { _ = conn.Close() }()
		if r.Method == http.MethodConnect {
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
			_, _ = http.ReadRequest(rest.Reader)
		}
		_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\nvia "+r.RequestURI+" "+r.Header.Get("Proxy-Authorization"))
	})))
	w.upstream = func(*http.Request) (*url.URL, error) { return url.Parse("http://me:pw@proxy.example:3128") }
	proxy := w.open(Grant{Allow: []string{"*"}}).Env["http_proxy"]
	for request, want := range map[string]string{
		get("http://example.com/a"):      "via http://example.com/a Basic bWU6cHc=",
		tunnelled("unknown.example:443"): "via unknown.example:443 Basic bWU6cHc=",
		tunnelled("inside.example:443"):  "--allow-private",
		tunnelled("intranet:443"):        "--allow-private",
		tunnelled("db.internal:443"):     "--allow-private",
	} {
		if answer := w.exchange(proxy, request); !strings.Contains(answer, want) {
			t.Errorf("%q: %s", request, answer)
		}
	}
	if dialled := w.seen(&w.dialled); dialled != "proxy.example:3128 proxy.example:3128" {
		t.Errorf("dialled %s", dialled)
	}
}
