package disk

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"aenv/repo"
)

const (
	large = 1 << 20 // a sequential read
	small = 4 << 10 // a random one
	// turns is how often a sample changes sides, so that both meet the same load.
	turns = 8
)

// measure is a pattern of reads, and its samples in MiB/s.
type measure struct {
	inMemory bool // or else only in the disk cache
	length   int
	offsets  []int64

	ours, baseline []float64
}

func (m *measure) name() string {
	return map[bool]string{true: "memory tier, ", false: "disk cache only, "}[m.inMemory] +
		map[int]string{large: "sequential 1 MiB", small: "random 4 KiB"}[m.length]
}

// newMeasures lists the measures in the order that they must run. The first two
// touch each chunk once between them, which brings it into memory for the others.
func newMeasures(size int64) []*measure {
	rng := rand.New(rand.NewPCG(1, 1))
	steps := func(from, to, step int64) (offsets []int64) {
		for off := from; off < to; off += step {
			offsets = append(offsets, off)
		}
		return offsets
	}
	scattered := func(offsets []int64) []int64 {
		for i := range offsets {
			offsets[i] += rng.Int64N(repo.MaxChunk/small) * small
		}
		rng.Shuffle(len(offsets), func(i, j int) { offsets[i], offsets[j] = offsets[j], offsets[i] })
		return offsets
	}
	return []*measure{
		{length: large, offsets: steps(0, size/2, large)},
		{length: small, offsets: scattered(steps(size/2, size, repo.MaxChunk))},
		{inMemory: true, length: large, offsets: slices.Repeat(steps(0, size, large), 4)},
		{inMemory: true, length: small, offsets: scattered(slices.Repeat(steps(0, size, repo.MaxChunk), 4))},
	}
}

// round takes one sample of each measure, and checks that the reads came from the tier that it names.
func (s *session) round(ctx context.Context, measures []*measure, number int) error {
	for _, m := range measures {
		before, err := s.client.Status(ctx)
		if err != nil {
			return err
		}
		if err := s.sample(m, number); err != nil {
			return err
		}
		after, err := s.client.Status(ctx)
		if err != nil {
			return err
		}
		chunks := int64(len(m.offsets) * max(1, m.length/repo.MaxChunk))
		fromDisk, fetched := after.Cache.DiskHits-before.Cache.DiskHits, after.Cache.Misses-before.Cache.Misses
		if fetched > 0 || (m.inMemory && fromDisk > 0) || (!m.inMemory && fromDisk < chunks) {
			return fmt.Errorf("%s: of %d chunks, %d came from the disk cache and %d from the repository", m.name(), chunks, fromDisk, fetched)
		}
	}
	return nil
}

func (s *session) sample(m *measure, first int) error {
	sides := [2]*os.File{s.ours, s.baseline}
	var spent [2]time.Duration
	for turn := range turns {
		for i := range sides {
			side, start := (first+turn+i)%2, time.Now()
			for _, off := range m.offsets[turn*len(m.offsets)/turns : (turn+1)*len(m.offsets)/turns] {
				if _, err := sides[side].ReadAt(s.buffer[:m.length], off); err != nil {
					return err
				}
			}
			spent[side] += time.Since(start)
		}
	}
	mib := float64(len(m.offsets)*m.length) / (1 << 20)
	m.ours, m.baseline = append(m.ours, mib/spent[0].Seconds()), append(m.baseline, mib/spent[1].Seconds())
	return nil
}
