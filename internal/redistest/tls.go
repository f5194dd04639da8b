package redistest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"time"
)

// RealTLS is Real for a server that speaks only TLS, with a new self-signed
// certificate that Server.TLS trusts.
func RealTLS(t TB, args ...string) *Server {
	t.Helper()
	s := newServer(t)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "redistest"},
		IPAddresses: []net.IP{net.ParseIP(host)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(24 * time.Hour),
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	s.write("cert.pem", cert)
	s.write("key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))

	s.TLS = &tls.Config{ServerName: host, RootCAs: x509.NewCertPool()}
	s.TLS.RootCAs.AppendCertsFromPEM(cert)
	s.launch(dataConfig+fmt.Sprintf(`
port 0
tls-port %d
tls-cert-file cert.pem
tls-key-file key.pem
tls-auth-clients no
`, s.port), args...)
	return s
}
