package embedded

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"time"

	"go.temporal.io/server/common/rpc/encryption"
)

// privateTLS closes Temporal's ports, which it insists on having, to other
// processes: both ends of each connection must hold a key that is only in memory.
type privateTLS struct{ config *tls.Config }

func newPrivateTLS() (privateTLS, error) {
	const name = "temporal.rollfarm.invalid"
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return privateTLS{}, err
	}
	template := &x509.Certificate{
		DNSNames: []string{name},
		// Valid whatever happens to the clock.
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return privateTLS{}, err
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return privateTLS{}, err
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(certificate)
	return privateTLS{&tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		ServerName:   name, RootCAs: trusted,
		ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: trusted,
	}}, nil
}

func (p privateTLS) GetInternodeServerConfig() (*tls.Config, error) { return p.config.Clone(), nil }
func (p privateTLS) GetInternodeClientConfig() (*tls.Config, error) { return p.config.Clone(), nil }
func (p privateTLS) GetFrontendServerConfig() (*tls.Config, error)  { return p.config.Clone(), nil }
func (p privateTLS) GetFrontendClientConfig() (*tls.Config, error)  { return p.config.Clone(), nil }

func (p privateTLS) GetRemoteClusterClientConfig(string) (*tls.Config, error) {
	return p.config.Clone(), nil
}

func (privateTLS) GetExpiringCerts(time.Duration) (expiring, expired encryption.CertExpirationMap, err error) {
	return nil, nil, nil
}
