// Package web is the dashboard: one page, which holds its own script and style.
// A server's asks the API for its data, and a report's has the data inside.
package web

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strings"
	"sync"
)

//go:embed assets
var assets embed.FS

// The scripts share one scope, since a page from file:// cannot import modules. They only declare things, and start runs last.
var (
	script = sync.OnceValue(func() string { return "'use strict';\n" + join("assets/*.js") + "start();\n" })
	style  = sync.OnceValue(func() string { return join("assets/*.css") })
)

func join(pattern string) string {
	var all strings.Builder
	names, _ := fs.Glob(assets, pattern) // neither this nor reading can fail for what is embedded
	for _, name := range names {
		text, _ := assets.ReadFile(name)
		all.Write(text)
	}
	return all.String()
}

// policy lets only our own script and style run, and makes the browser refuse any string as markup.
func policy(connect string) string {
	hash := func(text string) string {
		sum := sha256.Sum256([]byte(text))
		return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
	}
	return fmt.Sprintf("default-src 'none'; script-src %s; style-src %s; img-src data:; connect-src %s; "+
		"base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'", hash(script()), hash(style()), connect)
}

func page(head, data string) string {
	return strings.NewReplacer("{{head}}", head, "{{style}}", style(), "{{data}}", data, "{{script}}", script()).Replace(join("assets/page.html"))
}

// Handler serves the page, which holds nothing of any job.
func Handler() http.Handler {
	text, rules := page("", ""), policy("'self'")+"; frame-ancestors 'none'"
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Content-Security-Policy", rules)
		w.Header().Set("Referrer-Policy", "no-referrer")
		_, _ = io.WriteString(w, text)
	})
}

// WriteReport writes the page with data inside, as JSON. That page can reach no server.
func WriteReport(w io.Writer, data any) error {
	text, err := json.Marshal(data) // which escapes every <, so nothing in it can end the element
	if err != nil {
		return err
	}
	_, err = io.WriteString(w, page(`<meta http-equiv="Content-Security-Policy" content="`+policy("'none'")+`">`,
		`<script type="application/json" id="report">`+string(text)+`</script>`))
	return err
}
