package docker

import (
	"cmp"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/moby/moby/api/types/network"
)

const (
	logDriver = "json-file"
	// Every command of a guest has these limits of open files.
	softFiles, hardFiles = 65536, 1048576
)

// taken are the fields that take effect, or that checkSettings looks at, or that ask for what every sandbox has:
// an init, all capabilities, no swap, no seccomp and a disk of its own.
var taken = strings.Fields(`Image Cmd Entrypoint Env User WorkingDir Labels Tty OpenStdin StdinOnce AttachStdin AttachStdout AttachStderr
	Hostname ExposedPorts Volumes NetworkDisabled StopSignal StopTimeout ArgsEscaped Healthcheck HostConfig
	AutoRemove ConsoleSize PortBindings NetworkMode ExtraHosts RestartPolicy LogConfig Ulimits ShmSize ContainerIDFile
	Memory MemorySwap NanoCpus CpuQuota CpuPeriod Init Privileged CapAdd CapDrop SecurityOpt`)

const elsewhere = "a container is a machine on a node, which cannot see the client's "

var reasons = map[string]string{
	"binds": elsewhere + "files; copy them in", "mounts": elsewhere + "files; copy them in", "volumesfrom": "containers share no files",
	"devices": elsewhere + "devices", "devicerequests": elsewhere + "devices", "networkingconfig": "containers share no network; publish ports",
	"publishallports": "an image's EXPOSE is not kept; name each port",
}

// checkSettings refuses whatever a container asks for that would have no effect.
func checkSettings(s state, fields map[string]any) error {
	all := maps.Clone(fields)
	for name, value := range fields {
		if host, ok := value.(map[string]any); ok && strings.EqualFold(name, "HostConfig") {
			maps.Copy(all, host)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if asksFor(all[name]) && !slices.ContainsFunc(taken, func(known string) bool { return strings.EqualFold(known, name) }) {
			return invalid("%.80s is not supported: %s", name, cmp.Or(reasons[strings.ToLower(name)], "a container is a virtual machine here"))
		}
	}
	c, h := s.Config, s.Host
	account, _, _ := strings.Cut(s.user(), ":")
	switch memory := cmp.Or(s.memoryMiB(), int64(s.Image.MemoryMB)); {
	case len(s.argv()) == 0:
		return invalid("no command specified")
	case c.WorkingDir != s.Image.WorkDir && !path.IsAbs(c.WorkingDir):
		return invalid("the working directory %.200q is invalid, it needs to be an absolute path", c.WorkingDir)
	case c.Healthcheck != nil && len(c.Healthcheck.Test) > 0 && c.Healthcheck.Test[0] != "NONE":
		return invalid("Healthcheck is not supported: run the check with exec")
	case h.NetworkMode != "" && !h.NetworkMode.IsDefault() && !h.NetworkMode.IsBridge() && !h.NetworkMode.IsNone():
		return invalid("the network %.80q is not supported: %s", h.NetworkMode, reasons["networkingconfig"])
	case !h.RestartPolicy.IsNone():
		return invalid("RestartPolicy is not supported: start the container again")
	case cmp.Or(h.LogConfig.Type, logDriver) != logDriver || len(h.LogConfig.Config) > 0:
		return invalid("LogConfig is not supported: the endpoint keeps all output until the container is removed")
	case len(h.CapDrop) > 0 && (account == "root" || account == "0"):
		return invalid("CapDrop is not supported for root, who has all capabilities in its own machine; name another user")
	case slices.ContainsFunc(h.SecurityOpt, func(option string) bool {
		return !strings.HasSuffix(option, "unconfined") && !strings.HasSuffix(option, "disable")
	}):
		return invalid("SecurityOpt is not supported: a container's confinement is its machine")
	case h.ShmSize > memory<<20/2:
		return invalid("ShmSize is above half of the container's memory, %d MiB; ask for more memory", memory)
	}
	for _, limit := range h.Ulimits {
		if limit == nil || limit.Name != "nofile" || limit.Soft > softFiles || limit.Hard > hardFiles {
			return invalid("Ulimits are not supported, but for nofile up to %d:%d, which every command has", softFiles, hardFiles)
		}
	}
	for port := range h.PortBindings {
		if port.Proto() != network.TCP {
			return invalid("the port %s cannot be published: only TCP is supported", port)
		}
	}
	_, unknown := signalOf(cmp.Or(c.StopSignal, "TERM"))
	_, err := hostsOf(s)
	return cmp.Or(unknown, err)
}

// asksFor reports whether a field's value is anything but one of the ways to leave it unset.
func asksFor(value any) bool {
	switch v := value.(type) {
	case map[string]any:
		for key, inner := range v {
			if asksFor(inner) || strings.HasPrefix(key, "/") { // a path is a request by itself
				return true
			}
		}
		return false
	case []any:
		return slices.ContainsFunc(v, asksFor)
	case float64:
		return v > 0
	}
	return value != nil && value != false && value != ""
}

// hostsOf returns a container's further lines of /etc/hosts.
func hostsOf(s state) (lines []string, _ error) {
	if s.Config.Hostname != "" {
		lines = append(lines, "127.0.1.1 "+s.Config.Hostname)
	}
	for _, entry := range s.Host.ExtraHosts {
		name, address, _ := strings.Cut(strings.Replace(entry, "=", ":", 1), ":")
		ip, err := netip.ParseAddr(strings.Trim(address, "[]"))
		if err != nil {
			return nil, invalid("ExtraHosts: %.200q needs an IP address, since the client's host is not the container's gateway", entry)
		}
		lines = append(lines, ip.String()+" "+name)
	}
	return lines, nil
}
