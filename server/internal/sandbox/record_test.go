package sandbox

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRecordsOfTheFirstReleaseKeepTheirMeaning(t *testing.T) {
	for flags, want := range map[string]State{
		`"state":"running"`:                          running,
		`"state":"deleted"`:                          removed,
		`"state":"paused"`:                           onRequest,
		`"state":"paused","idle":true`:               whenIdle,
		`"state":"paused","parked":true`:             onRestart,
		`"state":"paused","parked":true,"idle":true`: draining,
	} {
		old := `{"version":1,"id":"x","capture":"c","diskOnly":true,"checkpoints":[{"id":1,"capture":"d"}],"saved":{"diskOnly":true},` + flags + `}`
		r, err := Decode([]byte(old))
		require.NoError(t, err)
		require.Equal(t, want, r.State)
		require.Equal(t, []Point{{Capture: "c", DiskOnly: true}, {Capture: "d"}, {DiskOnly: true}}, []Point{r.Point, r.Checkpoints[0].Point, r.Saved.Point})

		// A node of that release may read the record from etcd.
		var before, after struct {
			Version        int
			State, Capture string
			Idle, Parked   bool
		}
		data, err := r.Encode()
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal([]byte(old), &before))
		require.NoError(t, json.Unmarshal(data, &after))
		require.Equal(t, before, after)
	}
	for _, damaged := range []string{``, `{}`, `{"version":1,"state":"asleep"}`, `{"version":1,"state":"paused","cause":"whim"}`} {
		_, err := Decode([]byte(damaged))
		require.Error(t, err, damaged)
	}
}

func TestAChildTakesTheParentsPlace(t *testing.T) {
	r := Record{ID: "x", Head: 3, Checkpoints: []Checkpoint{{ID: 1}, {ID: 2, Parent: 1}, {ID: 3, Parent: 2}, {ID: 4, Parent: 3}, {ID: 5, Parent: 4}}}
	r.dropCheckpoints(func(c Checkpoint) bool { return c.ID == 2 || c.ID == 3 })
	require.Equal(t, Record{
		ID: "x", Head: 1, Checkpoints: []Checkpoint{{ID: 1}, {ID: 4, Parent: 1}, {ID: 5, Parent: 4}}, Unwanted: []string{"checkpoints/x/2", "checkpoints/x/3"},
	}, r)
}

func TestTheArchitectureShowsTheTable(t *testing.T) {
	text, err := os.ReadFile("../../../ARCHITECTURE.md")
	require.NoError(t, err)
	for from, next := range successors {
		row := fmt.Sprintf("| %v | %s |", from, strings.Trim(strings.ReplaceAll(fmt.Sprint(next), " ", ", "), "[]"))
		require.True(t, len(next) == 0 || strings.Contains(string(text), row), row)
	}
}
