package files

import (
	"errors"
	"net/http"
	"strings"

	"aenv/runtime/guest/internal/account"
	"aenv/runtime/guest/internal/caller"
)

// AddUser serves POST /aenv/users.
func AddUser(w http.ResponseWriter, r *http.Request) {
	accept(w, r, func(c *caller.Caller) error {
		name, _, _ := strings.Cut(r.URL.Query().Get("name"), ":")
		err := account.Add(c.Defaults.Etc, name, r.URL.Query().Get("sudo") == "true")
		if errors.Is(err, account.ErrName) {
			return invalid("%w", err)
		}
		return err
	})
}
