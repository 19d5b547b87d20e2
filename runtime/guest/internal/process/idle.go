package process

import (
	"errors"
	"time"
)

// Processes without a command are at work if they use a twentieth of a CPU in idleSample.
const idleSample = 200 * time.Millisecond

// Idle says what keeps the guest at work, if anything: a command other than those
// with the given tag, or other processes that use the CPU.
func (s *Service) Idle(exempt string) error {
	running := s.table.list()
	for _, p := range running {
		if p.GetTag() != exempt {
			return errors.New("a command is running")
		}
	}
	if dirs := append(s.groups.foreign(), s.groups.dir); len(running) > 0 || s.groups.anyLeft() || len(dirs) > 1 {
		before := cpuTime(dirs)
		if time.Sleep(idleSample); cpuTime(dirs)-before > idleSample/20 {
			return errors.New("a background process is using the CPU")
		}
	}
	return nil
}
