package egress

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func npmPackage(t *testing.T) []byte {
	var packed bytes.Buffer
	zipped := gzip.NewWriter(&packed)
	w, manifest := tar.NewWriter(zipped), `{"name": "greeting", "version": "1.0.0", "description": "hello"}`
	err := w.WriteHeader(&tar.Header{Name: "package/package.json", Mode: 0o644, Size: int64(len(manifest))})
	_, written := io.WriteString(w, manifest)
	if err := errors.Join(err, written, w.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	return packed.Bytes()
}

// The names end in .invalid for plain HTTP, so a client that ignored the proxy would reach nothing.
// Over TLS it is the address in the test server's certificate.
func TestRealClients(t *testing.T) {
	for program, script := range map[string]string{
		"curl": `echo hello > served/file && curl -fsS $URL/file`,
		"git": `git init -q source && git -C source -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m hello &&
			git clone -q --bare source served/repo && git -C served/repo update-server-info && git clone -q $URL/repo copy && git -C copy log`,
		"npm": `echo '{"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
				{"name": "greeting", "version": "1.0.0", "dist": {"tarball": "'$URL'/greeting.tgz"}}}}' > served/greeting &&
			npm install --prefix . --fetch-retries 0 --no-audit --no-fund --no-update-notifier --registry $URL greeting && cat node_modules/greeting/package.json`,
	} {
		for _, scheme := range []string{"http", "https"} {
			t.Run(program+"/"+scheme, func(t *testing.T) {
				if _, err := exec.LookPath(program); err != nil {
					t.Skipf("%s is not installed", program)
				}
				dir := t.TempDir()
				served, ca := filepath.Join(dir, "served"), filepath.Join(dir, "ca.pem")
				err := errors.Join(os.Mkdir(served, 0o755), os.WriteFile(filepath.Join(served, "greeting.tgz"), npmPackage(t), 0o644))
				server, host := httptest.NewUnstartedServer(http.FileServer(http.Dir(served))), "packages.invalid"
				env := []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "GIT_CONFIG_NOSYSTEM=1", "npm_config_globalconfig=" + dir + "/none"}
				if scheme == "https" {
					server.StartTLS()
					host = server.Listener.Addr().String()
					err = errors.Join(err, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o644))
					env = append(env, "CURL_CA_BUNDLE="+ca, "GIT_SSL_CAINFO="+ca, "npm_config_strict_ssl=false") // npm cannot match an address to a certificate
				} else {
					server.Start()
				}
				if err != nil {
					t.Fatal(err)
				}
				w := newWorld(t, policyOf(t, "127.0.0.1", ""), server)
				for name, value := range w.open(Grant{Allow: []string{"packages.invalid", "127.0.0.1"}}).Env {
					if strings.HasPrefix(value, "http://") {
						value = w.real(value)
					}
					env = append(env, name+"="+value)
				}
				client := exec.CommandContext(t.Context(), "sh", "-c", script)
				client.Dir, client.Env = dir, append(env, "URL="+scheme+"://"+host)
				output, err := client.CombinedOutput()
				if err != nil || !bytes.Contains(output, []byte("hello")) || w.seen(&w.dialled) == "" {
					t.Errorf("%v, having dialled %q: %s", err, w.seen(&w.dialled), output)
				}
			})
		}
	}
}
