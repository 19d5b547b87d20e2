package qemu

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime"
	"aenv/runtime/internal/plugin"
)

func TestCanRestore(t *testing.T) {
	q := &qemu{version: plugin.Version{8, 2, 2}, tscKHz: 2_600_000}
	q.identity = runtime.Identity{Runtime: name, Version: "8.2.2", Model: q.model(), CPU: emulatedCPU + " at 2600 MHz"}
	for _, c := range []struct{ version, rate, refusal string }{
		{"8.2.7", "2596 MHz", ""},
		{"8.1.2", "2600 MHz", `QEMU "8.1.2"`},
		{"10.2.2", "2600 MHz", `QEMU "10.2.2"`},
		{"", "2600 MHz", `QEMU ""`},
		{"8.2.2", "3000 MHz", "3000 MHz"},
		{"8.2.2", "NaN MHz", "NaN MHz"},
	} {
		err := q.CanRestore(runtime.Identity{Runtime: name, Version: c.version, Model: q.model(), CPU: emulatedCPU + " at " + c.rate})
		if c.refusal == "" {
			require.NoError(t, err)
			continue
		}
		require.ErrorIs(t, err, runtime.ErrIncompatible)
		require.ErrorContains(t, err, c.refusal)
	}
}
