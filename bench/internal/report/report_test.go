package report

import (
	"encoding/xml"
	"fmt"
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

func TestTargetsAndChart(t *testing.T) {
	r := New("setup")
	r.Add("slow <b>", "ms", []float64{3}, "bare", []float64{2}).Target = 1.2
	r.Add("quick", "ms", []float64{1}, "bare", []float64{2}).Target = 1
	r.Add("sparse", "MiB", []float64{8}, "used", []float64{1}).Floor = 10
	var table, chart strings.Builder
	require.NoError(t, r.Write(&table, false))
	require.Regexp(t, `1.50 +MISSES 1.2\n.*0.50 +meets 1\n.*8.00 +MISSES 10\n`, table.String())

	require.NoError(t, Chart(&chart, *r))
	var svg struct {
		Texts []string `xml:"text"`
		Bars  []struct {
			Width string `xml:"width,attr"`
		} `xml:"rect"`
	}
	require.NoError(t, xml.Unmarshal([]byte(chart.String()), &svg))
	require.Contains(t, svg.Texts, "slow <b> / bare")
	require.Equal(t, "[{100%} {188} {75}]", fmt.Sprint(svg.Bars))
}
