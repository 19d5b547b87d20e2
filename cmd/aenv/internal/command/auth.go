package command

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"aenv/cmd/aenv/internal/config"
	"aenv/cmd/aenv/internal/ui"
	"aenv/internal/textfile"
	"aenv/server/client"
)

func (a *app) authCommand() *cobra.Command {
	return runs(&cobra.Command{
		Use:   "auth",
		Short: "Save a node's URL and API key",
		Long: "Check a node's URL and API key, and save them for the other commands.\n" +
			"Each comes from its flag or its E2B_* variable, or is asked for. A key can also be piped in.",
		Example: "  aenv auth\n  aenv auth --url https://node.example:8000 --ca-file ca.pem --api-key - <key.txt",
	}, func(ctx context.Context, _ []string) error { return a.runAuth(ctx) })
}

func (a *app) runAuth(ctx context.Context) (err error) {
	saved, _ := config.Load() // a damaged file is about to be replaced
	saved.APIKey = ""
	flags := a.flags
	if flags.URL == "" && os.Getenv("E2B_API_URL") == "" && ui.IsTerminal(os.Stdin) {
		if flags.URL, err = ask(ctx, fmt.Sprintf("Node's URL [%s]: ", cmp.Or(saved.URL, config.LocalURL)), false); err != nil {
			return err
		}
	}
	if a.node, err = config.Merge(flags, saved); err != nil {
		return err
	}
	if a.node.APIKey == "" || a.node.APIKey == "-" {
		a.node.KeySource = "the input"
		if a.node.APIKey, err = secret(ctx, "API key"); err != nil {
			return err
		}
	}
	if err := a.dial(); err != nil {
		return err
	}
	if _, err := collect(a.api.List(ctx, client.Filter{}), 1); err != nil {
		return fmt.Errorf("%s does not answer as a node does: %w", a.node.URL, err)
	}
	path, err := config.Save(a.node)
	if err != nil {
		return err
	}
	if now, err := config.Merge(config.Node{}, a.node); err != nil || now.URL != a.node.URL || now.APIKey != a.node.APIKey {
		say("E2B_API_URL and E2B_API_KEY win over what is saved, for as long as they are set.")
	}
	return a.print(outcome{path, fmt.Sprintf("Saved the key of %s in %s", a.node.URL, path), map[string]string{"url": a.node.URL, "path": path}})
}

// secret reads one line, which a terminal does not show.
func secret(ctx context.Context, what string) (text string, err error) {
	if ui.IsTerminal(os.Stdin) {
		text, err = ask(ctx, what+": ", true)
	} else {
		text, err = textfile.Decode(os.Stdin)
	}
	switch text = strings.TrimSpace(text); {
	case err != nil:
		return "", fmt.Errorf("reading the %s: %w", what, err)
	case text == "":
		return "", fmt.Errorf("no %s was given", what)
	case strings.Contains(text, "\n"):
		return "", fmt.Errorf("the %s must be the only line of the input", what)
	}
	return text, nil
}

// ask prompts on a terminal, and leaves it as it was even when ctx ends.
func ask(ctx context.Context, prompt string, hidden bool) (string, error) {
	fd := int(os.Stdin.Fd())
	state, err := term.GetState(fd)
	if err != nil {
		return "", err
	}
	fmt.Fprint(os.Stderr, ui.Printable(prompt))
	var line []byte
	read := make(chan error, 1)
	go func() {
		var err error
		if hidden {
			line, err = term.ReadPassword(fd)
			fmt.Fprintln(os.Stderr)
		} else if line, err = bufio.NewReader(os.Stdin).ReadBytes('\n'); errors.Is(err, io.EOF) {
			err = errors.New("no answer was given")
		}
		read <- err
	}()
	select {
	case err := <-read:
		return strings.TrimSpace(string(line)), err
	case <-ctx.Done():
		fmt.Fprintln(os.Stderr)
		return "", errors.Join(ctx.Err(), term.Restore(fd, state))
	}
}
