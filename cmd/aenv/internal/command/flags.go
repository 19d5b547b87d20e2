package command

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// seconds is a flag such as 300, 90s, 1h30m or 7d.
type seconds int64

const defaultTimeout seconds = 300

func (s *seconds) Type() string   { return "duration" }
func (s *seconds) String() string { return strconv.FormatInt(int64(*s), 10) }

func (s *seconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if digits, days := strings.CutSuffix(text, "d"); days {
		d, err = time.ParseDuration(digits + "h")
		d = min(d, math.MaxInt64/24) * 24
	} else if err != nil {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d < time.Second {
		return errors.New("it must be a second or more, such as 300, 10m, 2h or 7d")
	}
	*s = seconds(d / time.Second)
	return nil
}

func (s seconds) duration() time.Duration { return time.Duration(s) * time.Second }

// mebibytes is a flag such as 512, 512M or 4G.
type mebibytes int64

func (m *mebibytes) Type() string   { return "size" }
func (m *mebibytes) String() string { return strconv.FormatInt(int64(*m), 10) }

func (m *mebibytes) Set(text string) error {
	number := strings.TrimRight(strings.ToUpper(text), "MGTIB")
	units := map[string]float64{"": 1}
	for letter, size := range map[string]float64{"M": 1, "G": 1 << 10, "T": 1 << 20} {
		units[letter], units[letter+"B"], units[letter+"I"], units[letter+"IB"] = size, size, size, size
	}
	n, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if n *= units[strings.ToUpper(text)[len(number):]]; err != nil || n < 1 || n > 1<<40 || n != math.Trunc(n) {
		return errors.New("it must be whole mebibytes, such as 512, 512M or 4G")
	}
	*m = mebibytes(n)
	return nil
}

// count is a flag of 1 or more.
type count int64

func (c *count) Type() string   { return "N" }
func (c *count) String() string { return strconv.FormatInt(int64(*c), 10) }

func (c *count) Set(text string) error {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 1 {
		return errors.New("it must be a whole number from 1")
	}
	*c = count(n)
	return nil
}

// given is nil for a flag that was left out.
func given[N ~int64](n N) *int64 {
	if n == 0 {
		return nil
	}
	return new(int64(n))
}

// falseIf is nil unless a flag turns a setting off.
func falseIf(off bool) *bool {
	if !off {
		return nil
	}
	return new(false)
}

// pairs is a repeated flag of KEY=VALUE.
type pairs struct {
	values map[string]string
	// inherit makes a bare KEY stand for our own variable.
	inherit bool
}

func (p *pairs) Type() string   { return "KEY=VALUE" }
func (p *pairs) String() string { return "" }

func (p *pairs) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if key == "" || !ok && !p.inherit {
		return errors.New("it must be KEY=VALUE")
	}
	if !ok {
		if value, ok = os.LookupEnv(key); !ok {
			return fmt.Errorf("it must be KEY=VALUE, since %s is not set here", key)
		}
	}
	if p.values == nil {
		p.values = map[string]string{}
	}
	p.values[key] = value
	return nil
}

// size is the flags that size a machine.
type size struct {
	cpus   count
	memory mebibytes
}

func (s *size) addTo(cmd *cobra.Command) {
	cmd.Flags().Var(&s.cpus, "cpu", "the number of CPUs")
	cmd.Flags().Var(&s.memory, "mem", "the memory, in MiB or such as 4G")
	acceptSynonyms(cmd)
}

// synonyms are the spellings of AgentENV, E2B and Docker.
var synonyms = map[string]string{
	"cpu-count": "cpu", "cpus": "cpu", "memory-mb": "mem", "memory": "mem", "disk-size-mb": "disk", "disk-mb": "disk",
	"user-image": "image", "sandbox-id": "sandbox", "cwd": "workdir",
}

func acceptSynonyms(cmd *cobra.Command) {
	cmd.Flags().SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if ours, ok := synonyms[name]; ok {
			name = ours
		}
		return pflag.NormalizedName(name)
	})
}
