// Package page serves the operator's page. Its files hold no facts: it asks for the
// API key, and reads them from the API.
package page

import (
	"embed"
	"io/fs"
	"net/http"
)

// Path is where the page is.
const Path = "/ui/"

//go:embed static
var static embed.FS

// policy allows only the page's own script and style, and no string to become markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Handler serves everything under Path.
func Handler() http.Handler {
	root, _ := fs.Sub(static, "static") // fails only for a malformed name
	files := http.StripPrefix(Path, http.FileServerFS(root))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", policy)
		w.Header().Set("Cross-Origin-Opener-Policy", "same-origin")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-cache")
		files.ServeHTTP(w, r)
	})
}
