// Package storetest runs a real S3 server, SeaweedFS, for tests.
package storetest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// Bucket exists on every Seaweed.
const Bucket = "results"

const accessKey, secretKey = "test-key", "test-secret"

// Env gives a client the keys, and keeps it from looking for others in files or on the network.
var Env = []string{
	"AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey, "AWS_SESSION_TOKEN=", "AWS_PROFILE=",
	"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
}

// Setenv puts Env into this process, until the test ends.
func Setenv(t *testing.T) {
	for _, variable := range Env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// Seaweed is a server on loopback.
type Seaweed struct {
	// Endpoint is its URL.
	Endpoint string

	t       *testing.T
	dir     string
	command []string
	process *exec.Cmd
}

// StartSeaweed starts a server that lasts until the test ends. Without the program, it skips the test.
func StartSeaweed(t *testing.T) *Seaweed {
	t.Helper()
	s := &Seaweed{t: t, dir: t.TempDir()}
	s.command = []string{
		findWeed(t), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
		"-dir=.", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-s3.port.iceberg=0",
		"-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=64MiB", "-volume.preStopSeconds=0",
	}
	ports := freePorts(t, 8)
	for i, part := range []string{"s3", "master", "volume", "filer"} {
		s.command = append(s.command, fmt.Sprintf("-%s.port=%d", part, ports[2*i]), fmt.Sprintf("-%s.port.grpc=%d", part, ports[2*i+1]))
	}
	s.Endpoint = fmt.Sprintf("http://127.0.0.1:%d", ports[0])
	t.Cleanup(s.Kill)
	s.Start()
	return s
}

// freePorts lie below those that the kernel hands out, so no connection takes one while the server is down.
func freePorts(t *testing.T, count int) (ports []int) {
	t.Helper()
	for port := 20000 + rand.IntN(10000); len(ports) < count; port++ {
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			ports = append(ports, port)
			_ = listener.Close()
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			t.Fatal(err)
		}
	}
	return ports
}

func findWeed(t *testing.T) string {
	t.Helper()
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if path, err := exec.LookPath(filepath.Join(dir, ".tools/servers/bin/weed")); err == nil {
			return path
		}
	}
	path, err := exec.LookPath("weed")
	if err != nil {
		t.Skip("needs SeaweedFS: put weed on PATH, or install micromamba and run `make dev`")
	}
	return path
}

// Location is what bucket.Open takes for a prefix in Bucket.
func (s *Seaweed) Location(prefix string) string {
	return "s3://" + Bucket + "/" + prefix + "?endpoint=" + s.Endpoint
}

// Start starts a server that was killed, with its ports and its files, and waits until it takes a write.
func (s *Seaweed) Start() {
	s.t.Helper()
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		s.t.Fatal(err)
	}
	defer func() { _ = log.Close() }()
	process := exec.Command(s.command[0], s.command[1:]...)
	process.Dir, process.Stdout, process.Stderr = s.dir, log, log
	process.Env = append([]string{"HOME=" + s.dir, "TMPDIR=" + s.dir}, Env...)
	process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := process.Start(); err != nil {
		s.t.Fatal(err)
	}
	s.process = process
	client := s3.New(s3.Options{
		BaseEndpoint: &s.Endpoint, UsePathStyle: true, Region: "us-east-1", Retryer: aws.NopRetryer{},
		Credentials: credentials.NewStaticCredentialsProvider(accessKey, secretKey, ""),
		HTTPClient:  &http.Client{Timeout: 20 * time.Second},
	})
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(100 * time.Millisecond) {
		_, _ = client.CreateBucket(s.t.Context(), &s3.CreateBucketInput{Bucket: new(Bucket)}) // after a restart it exists
		_, err := client.PutObject(s.t.Context(), &s3.PutObjectInput{Bucket: new(Bucket), Key: new("ready"), Body: strings.NewReader(strings.Repeat("x", 4096))})
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			text, _ := os.ReadFile(log.Name())
			s.t.Fatalf("SeaweedFS did not start: %v\n%s", err, text[max(0, len(text)-4000):])
		}
	}
}

// Kill ends the server at once.
func (s *Seaweed) Kill() {
	if s.process != nil {
		_ = s.process.Process.Kill()
		_ = s.process.Wait()
		s.process = nil
	}
}
