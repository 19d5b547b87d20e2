package chaos

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

const (
	racers    = 20
	raceCalls = 12 // for each
)

type call struct {
	verb  string
	hours int // of a timeout
}

// life is a sandbox as its clients see it. Its time left is rounded to hours.
type life struct {
	state string
	hours int
}

type outcome struct {
	status int
	seen   life // by a get
}

// step is what a sandbox does with calls that come one at a time.
func (l life) step(c call) (life, outcome) {
	paused := l.state == "paused"
	switch {
	case l.state == gone:
		return l, outcome{status: http.StatusNotFound}
	case c.verb == "get":
		return l, outcome{http.StatusOK, l}
	case c.verb == "delete":
		return life{state: gone}, outcome{status: http.StatusNoContent}
	case c.verb == "connect" && paused:
		return life{running, c.hours}, outcome{status: http.StatusCreated}
	case c.verb == "connect":
		return life{running, max(l.hours, c.hours)}, outcome{status: http.StatusOK}
	case paused:
		return l, outcome{status: http.StatusConflict}
	case c.verb == "pause":
		return life{state: "paused"}, outcome{status: http.StatusNoContent}
	}
	return life{running, c.hours}, outcome{status: http.StatusNoContent}
}

var model = porcupine.Model{
	Init: func() any { return life{running, 1} },
	Step: func(state, input, output any) (bool, any) {
		next, want := state.(life).step(input.(call))
		return want == output, next
	},
}

// send makes a call by hand, since the client hides the status of a success.
func (b *box) send(c call) (outcome, error) {
	method, path, body := http.MethodPost, "/"+c.verb, fmt.Sprintf(`{"timeout":%d}`, c.hours*3600)
	switch c.verb {
	case "get", "delete":
		method, path, body = strings.ToUpper(c.verb), "", ""
	case "pause":
		body = ""
	}
	req, err := http.NewRequestWithContext(b.t.Context(), method, b.node.process.URL()+"/sandboxes/"+b.SandboxID+path, strings.NewReader(body))
	if err != nil {
		return outcome{}, err
	}
	req.Header.Set(api.HeaderAPIKey, b.node.process.APIKey())
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return outcome{}, err
	}
	defer resp.Body.Close()
	out := outcome{status: resp.StatusCode}
	data, err := io.ReadAll(resp.Body)
	if err == nil && c.verb == "get" && out.status == http.StatusOK {
		var info api.SandboxInfo
		err = json.Unmarshal(data, &info)
		if out.seen.state = info.State; info.State == running {
			out.seen.hours = int(math.Round(time.Until(info.EndAt).Hours()))
		}
	}
	if out.status >= http.StatusInternalServerError {
		err = fmt.Errorf("%s: %s", c.verb, data)
	}
	return out, err
}

// race has each client make its calls in turn, and returns the history.
func (b *box) race(scripts [][]call, start time.Time) []porcupine.Operation {
	histories := make([][]porcupine.Operation, len(scripts))
	var clients sync.WaitGroup
	for i, script := range scripts {
		clients.Go(func() {
			for _, c := range script {
				began := time.Since(start)
				out, err := b.send(c)
				if err != nil {
					b.t.Error(err)
				}
				histories[i] = append(histories[i], porcupine.Operation{ClientId: i, Input: c, Call: int64(began), Output: out, Return: int64(time.Since(start))})
			}
		})
	}
	clients.Wait()
	return slices.Concat(histories...)
}

// watchVMMs returns the most VMMs that the sandbox had at once until ctx ended.
func (b *box) watchVMMs(ctx context.Context) (most int) {
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		// One look takes time. Those that are there in two were all there between them.
		first := b.vmms()
		both := slices.DeleteFunc(b.vmms(), func(pid int) bool { return !slices.Contains(first, pid) })
		most = max(most, len(both))
	}
	return most
}

func TestTwentyClientsRace(t *testing.T) {
	n, pick := newNode(t, config{}), random(t)
	scripts := func(length int, verbs ...string) [][]call {
		all := make([][]call, racers)
		for i := range all {
			for range length {
				all[i] = append(all[i], call{verbs[pick.IntN(len(verbs))], 1 + pick.IntN(3)})
			}
		}
		return all
	}
	for range max(1, 3*rounds) {
		b := n.marked(t)
		watching, stop := context.WithCancel(t.Context())
		most := make(chan int, 1)
		go func() { most <- b.watchVMMs(watching) }()

		// The marks are checked in a lull, and then some of the clients also delete.
		start, verbs := time.Now(), []string{"pause", "connect", "timeout", "get", "get"}
		history := b.race(scripts(raceCalls/2, verbs...), start)
		history = append(history, b.race([][]call{{{"connect", 1}}}, start)...)
		require.Equal(t, b.sums, b.run(readMarks))
		last := scripts(raceCalls/2, verbs...)
		for range 3 {
			last[pick.IntN(racers)][2+pick.IntN(raceCalls/2-2)].verb = "delete"
		}
		history = append(history, b.race(last, start)...)
		stop()

		statuses := map[int]int{}
		for _, op := range history {
			statuses[op.Output.(outcome).status]++
		}
		t.Logf("%d calls, by status: %v", len(history), statuses)
		require.Positive(t, statuses[http.StatusCreated], "no resume was raced")
		require.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(model, history, patience), "%+v", history)
		require.Equal(t, 1, <-most, "VMMs at once")
		b.ended(api.Deleted, false)
		n.clear(t)
	}
}

func TestTheModelRefusesWhatMustNotHappen(t *testing.T) {
	// linearizable takes calls that all overlap, after a pause.
	linearizable := func(verbs string, statuses ...int) bool {
		history := []porcupine.Operation{{Input: call{verb: "pause"}, Output: outcome{status: 204}, Return: 1}}
		for i, verb := range strings.Fields(verbs) {
			history = append(history, porcupine.Operation{Input: call{verb, 1}, Call: 2, Output: outcome{status: statuses[i]}, Return: 3})
		}
		return porcupine.CheckOperations(model, history)
	}
	require.True(t, linearizable("connect connect get delete", 200, 201, 404, 204))
	require.False(t, linearizable("connect connect", 201, 201), "two resumes")
	require.False(t, linearizable("connect get", 201, 404), "a false 404")
	require.False(t, linearizable("delete delete", 204, 204), "two deletes")
}
