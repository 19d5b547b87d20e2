package report

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPercentilesAndRatio(t *testing.T) {
	var descending []float64
	for i := 200; i > 0; i-- {
		descending = append(descending, float64(i))
	}
	r := New("setup")
	r.Add("pause", "ms", descending, "dump", []float64{900, 400, 1})
	r.Add("not measured", "ms", nil, "dump", []float64{1})
	require.Equal(t, []Row{{
		Name: "pause", Unit: "ms", Ours: Summary{200, 100, 198}, BaselineName: "dump", Baseline: Summary{3, 400, 900}, Ratio: 0.25,
	}}, r.Rows)

	var out strings.Builder
	require.NoError(t, r.Write(&out, false))
	require.Regexp(t, `pause +ms +200 +100.0 +198.0 +dump +400.0 +900.0 +0.25`, out.String())
}
