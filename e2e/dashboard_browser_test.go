package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
)

// tab is a page in Chromium. Its test fails if it logs an error, or asks for anything outside its origin.
type tab struct {
	t   *testing.T
	ctx context.Context

	mu sync.Mutex
	// tolerated are parts of errors that the test brings about.
	tolerated, faults []string
}

func openTab(t *testing.T, origin string, tolerated ...string) *tab {
	t.Helper()
	program, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("needs chromium, which `make dev` installs")
	}
	options := []chromedp.ExecAllocatorOption{chromedp.ExecPath(program), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun, chromedp.WindowSize(1200, 900)}
	for _, name := range []string{"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync", "disable-dev-shm-usage", "no-proxy-server"} {
		options = append(options, chromedp.Flag(name, true))
	}
	options = append(options, chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.*"), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	b := &tab{t: t, ctx: ctx, tolerated: tolerated}
	messages, requests := chromedp.Console(ctx), chromedp.Events(ctx, network.RequestWillBeSent)
	var listeners sync.WaitGroup
	var heard, seen int
	listeners.Go(func() {
		for message, err := range messages {
			if err == nil && (message.Type == "error" || message.Type == "warning" || message.Type == chromedp.ConsoleException) {
				heard++
				b.fault("the console says: " + message.Text)
			}
		}
	})
	listeners.Go(func() {
		for event, err := range requests {
			if err != nil {
				return
			}
			if seen++; !strings.HasPrefix(event.Request.URL, "data:") && (!strings.HasPrefix(event.Request.URL, origin) || strings.Contains(event.Request.URL, "rf_")) {
				b.fault("the page asked for " + event.Request.URL)
			}
		}
	})
	t.Cleanup(func() {
		closeTab()
		stop()
		listeners.Wait()
		if seen == 0 || heard == 0 && len(tolerated) > 0 {
			t.Errorf("the watch on the page does not work: it saw %d requests and %d errors", seen, heard)
		}
		for _, fault := range b.faults {
			t.Error(fault)
		}
	})
	return b
}

func (b *tab) fault(text string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !slices.ContainsFunc(b.tolerated, func(part string) bool { return strings.Contains(text, part) }) {
		b.faults = append(b.faults, text)
	}
}

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

func (b *tab) eval(format string, args ...any) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+fmt.Sprintf(format, args...)+")"))
	if err != nil {
		b.t.Fatal(err)
	}
	return value
}

// until waits for a view that has loaded, of which the expression is true.
func (b *tab) until(format string, args ...any) {
	b.t.Helper()
	condition := fmt.Sprintf(format, args...)
	for deadline := time.Now().Add(time.Minute); b.eval("!document.querySelector('[aria-busy]') && !!(%s)", condition) != "true"; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("it never came true that %s; the page says:\n%s", condition, b.eval("document.body.innerText"))
		}
	}
}

func (b *tab) sees(texts ...string) {
	b.t.Helper()
	for _, text := range texts {
		b.until("document.body.innerText.includes(%q)", text)
	}
}

func (b *tab) has(n int, selector string) {
	b.t.Helper()
	b.until("document.querySelectorAll(%q).length === %d", selector, n)
}

func (b *tab) click(selector string) {
	b.t.Helper()
	b.until("(e => e && (e.click(), true))(document.querySelector('[aria-busy]') ? null : document.querySelector(%q))", selector)
}

func (b *tab) choose(selector, value string) {
	b.t.Helper()
	b.until("(e => e && (e.value = %q, e.dispatchEvent(new Event('change'))))(document.querySelector(%q))", value, selector)
}

func (b *tab) visit(fragment string) { b.eval("location.hash = %q", fragment) }

func (b *tab) signIn(token string) {
	b.t.Helper()
	b.until("document.activeElement.id === 'token'")
	b.do(chromedp.KeyEvent(token + "\r"))
}

// picture saves the page, light and dark, if ROLLFARM_TEST_PICTURES names a folder.
func (b *tab) picture(name string) {
	b.t.Helper()
	dir := os.Getenv("ROLLFARM_TEST_PICTURES")
	if dir == "" {
		return
	}
	for _, scheme := range []string{"dark", "light"} {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}})
		var image []byte
		if err == nil {
			image, err = chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, name+"-"+scheme+".png"), image, 0o644)
		}
		if err != nil {
			b.t.Fatal(err)
		}
	}
}
