package build

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"aenv/server/api"
	"aenv/server/internal/fault"
)

// Limits of a recipe.
const (
	maxSteps = 1000
	// maxWord is the longest argument or variable that Linux hands to a program.
	maxWord = 128<<10 - 1
)

var (
	hashPattern = regexp.MustCompile(`^[0-9a-f]{32,128}$`)
	modePattern = regexp.MustCompile(`^(0?[0-7]{1,4})?$`)
)

func invalid(format string, args ...any) error { return fault.New(fault.ErrInvalid, format, args...) }

// checkRecipe refuses what is wrong whatever the base turns out to be.
func checkRecipe(r api.Recipe) error {
	switch login := r.Registry; {
	case r.FromDockerfile != nil && (r.FromImage != "" || r.FromTemplate != "" || len(r.Steps) > 0):
		return invalid("fromDockerfile takes the place of fromImage, fromTemplate and steps")
	case r.FromDockerfile == nil && (r.FromImage == "") == (r.FromTemplate == ""):
		return invalid("give either fromImage or fromTemplate")
	case !slices.Contains([]string{"", api.InitEntrypoint, api.InitSystemd, api.InitNone}, r.Init):
		return invalid("init must be %s, %s or %s, not %.40q", api.InitEntrypoint, api.InitSystemd, api.InitNone, r.Init)
	case r.Init == api.InitEntrypoint && (r.StartCmd != "" || r.IgnoreCmd):
		return invalid("init is entrypoint, which takes the place of startCmd and ignoreCmd")
	case r.NoAccount && !r.Dockerfile && r.FromDockerfile == nil:
		return invalid("noAccount needs dockerfile or fromDockerfile, since E2B's steps run as user")
	case r.KeepOtherImages && r.FromImage == "":
		return invalid("keepOtherImages needs fromImage")
	case len(r.Steps) > maxSteps:
		return invalid("there are %d steps, and the limit is %d", len(r.Steps), maxSteps)
	case login == nil:
	case login.Type == "aws":
		return fault.New(fault.ErrUnsupported, "fromImageRegistry: this node does not take AWS keys; log in as AWS, with the output of `aws ecr get-login-password`")
	case login.Type == "gcp":
		return fault.New(fault.ErrUnsupported, "fromImageRegistry: this node does not take the type gcp; log in as _json_key, with the service account's JSON as the password")
	case login.Type != "registry":
		return invalid(`fromImageRegistry: the type must be "registry", not %.40q`, login.Type)
	case login.Username == "" || login.Password == "":
		return invalid("fromImageRegistry needs a username and a password")
	}
	if err := checkWords(r.FromImage, r.FromTemplate, r.StartCmd, r.ReadyCmd); err != nil {
		return invalid("the base, startCmd or readyCmd: %w", err)
	}
	for i, step := range r.Steps {
		if err := checkStep(step); err != nil {
			return invalid("step %d (%.20s): %w", i+1, step.Type, err)
		}
	}
	return nil
}

func checkWords(words ...string) error {
	for _, word := range words {
		if len(word) > maxWord || strings.Contains(word, "\x00") {
			return fmt.Errorf("%.40q holds NUL, or is longer than the %d bytes that Linux allows", word, maxWord)
		}
	}
	return nil
}

func checkStep(step api.Step) error {
	args, n := step.Args, len(step.Args)
	need := func(ok bool, what string) error {
		if !ok {
			return fmt.Errorf("it takes %s", what)
		}
		return checkWords(args...)
	}
	switch strings.ToUpper(step.Type) {
	case api.StepRun:
		return need(n == 1 || n == 2, "a command, and perhaps a user")
	case api.StepExec:
		return need(n > 0 && args[0] != "", "a program and its arguments")
	case api.StepWorkDir:
		return need(n == 1 && args[0] != "", "one directory")
	case api.StepUser:
		return need(n == 1 && args[0] != "", "one user")
	case api.StepEnv, api.StepArg:
		for i := 0; i < n; i += 2 {
			if args[i] == "" || strings.Contains(args[i], "=") {
				return fmt.Errorf("the name %.100q is empty or holds =", args[i])
			}
		}
		return need(n > 0 && n%2 == 0, "pairs of a name and a value")
	case api.StepCopy:
		if !hashPattern.MatchString(step.FilesHash) {
			return need(false, "a filesHash of 32 to 128 lowercase hex digits")
		} else if n == 4 && !modePattern.MatchString(args[3]) {
			return fmt.Errorf("the mode %.20q is not octal, such as 0755", args[3])
		}
		return need(n >= 2 && n <= 4 && args[0] != "" && args[1] != "", "a source, a destination, and perhaps an owner and a mode")
	}
	return fmt.Errorf("the type must be one of RUN, COPY, ENV, WORKDIR, USER, ARG and EXEC")
}
