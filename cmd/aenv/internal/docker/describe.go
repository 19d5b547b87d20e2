package docker

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
)

// inspect never gives a PID, which SWE-bench would signal on its own machine.
func (c call) inspect(b *box) error {
	s := b.now()
	s.Host.LogConfig.Type, s.Host.NetworkMode = logDriver, cmp.Or(s.Host.NetworkMode, network.NetworkDefault)
	if s.Ports == nil {
		s.Ports = network.PortMap{}
	}
	if s.Config.Labels == nil {
		s.Config.Labels = map[string]string{}
	}
	return c.answer(http.StatusOK, container.InspectResponse{
		ID: s.ID, Name: "/" + s.Name, Created: s.Created.Format(time.RFC3339Nano), Path: s.argv()[0], Args: s.argv()[1:], Image: s.Image.Digest,
		Driver: "aenv", Platform: "linux", Config: &s.Config, HostConfig: &s.Host, Mounts: []container.MountPoint{},
		State: &container.State{
			Status: s.Status, Running: s.isUp(), Paused: s.Status == container.StatePaused, OOMKilled: s.OOM, ExitCode: s.ExitCode, Error: s.Error,
			StartedAt: s.Started.Format(time.RFC3339Nano), FinishedAt: s.Finished.Format(time.RFC3339Nano),
		},
		NetworkSettings: &container.NetworkSettings{SandboxID: s.Sandbox.SandboxID, Ports: s.Ports, Networks: map[string]*network.EndpointSettings{}},
	})
}

func (c call) list() error {
	filters, err := c.filters("ancestor", "id", "label", "name", "status")
	if err != nil {
		return err
	}
	matches, err := c.matcher(filters)
	if err != nil {
		return err
	}
	limit, _ := strconv.Atoi(c.query("limit")) // Docker takes anything else for none
	all := c.flag("all") || limit > 0 || len(filters["status"]) > 0
	var states []state
	for _, b := range c.all() {
		if s := b.now(); (all || s.isUp()) && matches(s) {
			states = append(states, s)
		}
	}
	if slices.SortFunc(states, func(a, b state) int { return b.Created.Compare(a.Created) }); limit > 0 {
		states = states[:min(limit, len(states))]
	}
	summaries := make([]container.Summary, len(states))
	for i, s := range states {
		summaries[i] = summarize(s)
	}
	return c.answer(http.StatusOK, summaries)
}

// matcher wants every label, and one value of each other filter.
func (c call) matcher(filters map[string][]string) (func(state) bool, error) {
	names, err := regexp.Compile(strings.Join(filters["name"], "|"))
	if err != nil {
		return nil, invalid("the filter name: %v", err)
	}
	for i, name := range filters["ancestor"] {
		image, _, err := c.findImage(name)
		if filters["ancestor"][i] = image.Digest; err != nil && !isAbsent(err) {
			return nil, err
		}
	}
	return func(s state) bool {
		for filter, value := range map[string]string{"id": s.ID, "status": string(s.Status), "ancestor": s.Image.Digest} {
			fits := func(wanted string) bool { return wanted == value || filter == "id" && strings.HasPrefix(value, wanted) }
			if len(filters[filter]) > 0 && !slices.ContainsFunc(filters[filter], fits) {
				return false
			}
		}
		for _, label := range filters["label"] {
			key, wanted, exact := strings.Cut(label, "=")
			if value, has := s.Config.Labels[key]; !has || exact && value != wanted {
				return false
			}
		}
		return names.MatchString(s.Name) || names.MatchString("/"+s.Name)
	}, nil
}

func summarize(s state) container.Summary {
	summary := container.Summary{
		ID: s.ID, Names: []string{"/" + s.Name}, Image: s.Config.Image, ImageID: s.Image.Digest, Command: strings.Join(s.argv(), " "), Created: s.Created.Unix(),
		Labels: s.Config.Labels, State: s.Status, Status: "Created", Ports: []container.PortSummary{}, Mounts: []container.MountPoint{},
	}
	if s.isUp() {
		if summary.Status = "Up " + units.HumanDuration(time.Since(s.Started)); s.Status == container.StatePaused {
			summary.Status += " (Paused)"
		}
	} else if s.Status == container.StateExited {
		summary.Status = fmt.Sprintf("Exited (%d) %s ago", s.ExitCode, units.HumanDuration(time.Since(s.Finished)))
	}
	for port, bindings := range s.Ports {
		for _, binding := range bindings {
			public, _ := strconv.ParseUint(binding.HostPort, 10, 16) // publish has written it
			summary.Ports = append(summary.Ports, container.PortSummary{IP: binding.HostIP, PrivatePort: port.Num(), PublicPort: uint16(public), Type: "tcp"})
		}
	}
	return summary
}
