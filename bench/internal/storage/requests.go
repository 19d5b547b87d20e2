package storage

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"aenv/repo/store/oss/osstest"
)

const (
	fewSnapshots = 100
	listingPage  = 50
	// probes is how many names are read at each size.
	probes = 10
)

// traffic is the requests of each run of the program.
type traffic struct{ read, list []float64 }

func (b *bench) requests() error {
	server, err := osstest.Start(b.ctx, b.dir)
	if err != nil {
		return err
	}
	defer server.Close()
	proxy, err := osstest.NewProxy(server)
	if err != nil {
		return err
	}
	defer proxy.Close()
	fleet, err := newFleet(b.ctx, server.Dir+"/repo")
	if err != nil {
		return err
	}
	var counts [2]traffic
	for i, n := range []int{fewSnapshots, b.Snapshots} {
		b.say("Counting requests with %d snapshots", n)
		if err := fleet.growTo(b.ctx, n); err != nil {
			return err
		}
		if counts[i], err = b.countRequests(proxy, fleet); err != nil {
			return err
		}
	}
	b.note("Requests are those of a whole aenv-repo run on S3. Each snapshot has a name, a manifest and a layer of its own, on a shared base of %d KiB.", fleetBase>>10)
	baseline := fmt.Sprintf("%d snapshots", fewSnapshots)
	b.report.Add(fmt.Sprintf("resolve and read, %d snapshots", b.Snapshots), "requests", counts[1].read, baseline, counts[0].read)
	b.report.Add(fmt.Sprintf("list %d of %d snapshots", listingPage, b.Snapshots), "requests", counts[1].list, baseline, counts[0].list)
	return nil
}

func (b *bench) countRequests(proxy *osstest.Proxy, f *fleet) (t traffic, err error) {
	counted := func(into *[]float64, args ...string) ([]byte, error) {
		proxy.ResetStats()
		c, err := b.run(b.Program, append(args, "--repo", proxy.Location("repo"))...)
		*into = append(*into, float64(proxy.Stats().Total.Requests))
		return c.stdout, err
	}
	for i := range probes {
		n := i * f.size / probes
		data, err := counted(&t.read, "export", snapshotName(n), "-")
		if err != nil {
			return t, err
		} else if !bytes.Equal(data, f.contents(n)) {
			return t, fmt.Errorf("%s has the wrong bytes", snapshotName(n))
		}
	}
	listing, err := counted(&t.list, "ls", "--json", "--limit", fmt.Sprint(listingPage))
	if err != nil {
		return t, err
	}
	var names []json.RawMessage
	if json.Unmarshal(listing, &names) != nil || len(names) != listingPage {
		return t, errors.New("the listing is not a full page")
	}
	return t, nil
}
