package sudo

import (
	"errors"
	"fmt"
	"strings"
)

const usage = "usage: sudo [-EHkKnSv] [-u USER] [-g GROUP] [-i | -s] [NAME=VALUE]... [COMMAND [ARGUMENT]...]"

// options are a command line.
type options struct {
	user, group        string
	keepEnv            bool
	login, shell, noop bool
	keep               []string // names of variables
	env, command       []string
}

var shortForms = map[string]string{
	"--preserve-env": "E", "--set-home": "H", "--non-interactive": "n", "--stdin": "S", "--login": "i", "--shell": "s",
	"--validate": "v", "--reset-timestamp": "k", "--user": "u", "--group": "g", "--prompt": "p",
}

func parse(args []string) (o options, err error) {
	for len(args) > 0 {
		arg := args[0]
		name, value, assigns := strings.Cut(arg, "=")
		switch {
		case arg == "--":
			o.command = args[1:]
			return o, o.check()
		case name == "--preserve-env" && assigns:
			o.keep, args = append(o.keep, strings.Split(value, ",")...), args[1:]
		case shortForms[name] != "":
			args, err = o.setFlags(shortForms[name]+value, args[1:])
		case strings.HasPrefix(arg, "--"):
			err = unsupported(name)
		case strings.HasPrefix(arg, "-"):
			args, err = o.setFlags(arg[1:], args[1:])
		case assigns && name != "" && !strings.Contains(name, "/"):
			o.env, args = append(o.env, arg), args[1:]
		default:
			o.command = args
			return o, o.check()
		}
		if err != nil {
			return o, err
		}
	}
	return o, o.check()
}

// setFlags applies a run of letters, and returns the arguments that they leave.
func (o *options) setFlags(letters string, rest []string) ([]string, error) {
	for i, letter := range letters {
		switch letter {
		case 'E':
			o.keepEnv = true
		case 'i':
			o.login = true
		case 's':
			o.shell = true
		case 'v', 'k', 'K':
			o.noop = true
		case 'H', 'n', 'S': // HOME is always set, and no password is ever asked for
		case 'u', 'g', 'p':
			value := letters[i+1:]
			if value == "" {
				if len(rest) == 0 {
					return nil, fmt.Errorf("-%c needs a value\n%s", letter, usage)
				}
				value, rest = rest[0], rest[1:]
			}
			if into := map[rune]*string{'u': &o.user, 'g': &o.group}[letter]; into != nil {
				*into = strings.TrimPrefix(value, "#")
			}
			return rest, nil
		default:
			return nil, unsupported("-" + string(letter))
		}
	}
	return rest, nil
}

func (o *options) check() error {
	if o.login && o.shell || len(o.command) == 0 && !o.login && !o.shell && !o.noop {
		return errors.New(usage)
	}
	return nil
}

func unsupported(option string) error {
	return fmt.Errorf("this stand-in for sudo has no option %s; install the real one\n%s", option, usage)
}
