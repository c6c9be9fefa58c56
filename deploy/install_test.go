package deploy_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// The archive only has the release's layout: this tests the installer, not Firecracker.
func TestInstallFirecrackerVerifiesTheChecksum(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil || runtime.GOARCH != "amd64" {
		t.Skip("needs curl on x86-64")
	}
	var archive bytes.Buffer
	packed := gzip.NewWriter(&archive)
	files := tar.NewWriter(packed)
	for _, name := range []string{"firecracker", "jailer"} {
		_ = files.WriteHeader(&tar.Header{Name: "release-v1.16.1-x86_64/" + name + "-v1.16.1-x86_64", Mode: 0o755, Size: int64(len(name))})
		_, _ = files.Write([]byte(name))
	}
	_, _ = files.Close(), packed.Close()

	for _, tampered := range []bool{false, true} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, ".sha256.txt") {
				_, _ = fmt.Fprintf(w, "%x  release.tgz\n", sha256.Sum256(archive.Bytes()))
				return
			}
			_, _ = w.Write(archive.Bytes())
			if tampered {
				_, _ = w.Write([]byte{0})
			}
		}))
		prefix := t.TempDir()
		install := exec.Command("./install-firecracker")
		install.Env = append(os.Environ(), "PREFIX="+prefix, "FIRECRACKER_MIRROR="+server.URL)
		output, err := install.CombinedOutput()
		server.Close()
		jailer, _ := os.ReadFile(filepath.Join(prefix, "bin/jailer"))
		if (err != nil) != tampered || (string(jailer) == "jailer") == tampered {
			t.Errorf("tampered=%v: error %v, jailer %q, output %s", tampered, err, jailer, output)
		}
	}
}
