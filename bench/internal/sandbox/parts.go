package sandbox

import (
	"time"

	"aenv/bench/internal/settle"
)

const (
	largeMB = 4096
	// writeCommand writes 1 GiB past the guest's page cache.
	writeCommand = "for _ in {1..32}; do dd if=/dev/shm/dirty of=big bs=1M oflag=direct,append conv=notrunc status=none || exit; done; echo ok"
)

// large compares pauses that have the same dirty memory.
func (s *script) large() {
	s.rounds((s.Rounds+3)/4, func(n int) {
		for _, series := range []string{pauseSmall, pauseLarge, pauseWritten} {
			one := s.subject()
			if series == pauseLarge {
				one.memoryMB = largeMB
			}
			if one.dirtied(); series == pauseWritten && n >= 0 {
				s.do(func() error { return one.run(writeCommand) })
			}
			s.timed(series, one.pause)
			s.do(one.delete)
		}
	})
}

// aged compares resuming after many generations, each of which has run a
// command, with resuming after one. Every tenth is committed.
func (s *script) aged() {
	old := s.subject().dirtied()
	for generation := range s.Generations {
		if s.do(old.pause); generation%10 == 9 {
			s.do(old.awaitDurable)
		}
		s.do(old.resume)
	}
	s.rounds(s.Rounds, func(int) {
		young := s.subject().dirtied()
		s.do(young.pause)
		s.timed(resumeFirst, young.resume)
		s.do(young.delete)
		s.do(old.pause)
		s.timed(resumeAged(s.Generations), old.resume)
	})
	s.do(old.delete)
}

// pooled creates sandboxes at a steady pace on a node with the default pools. Just
// before each, it runs the same command in the one before.
func (s *script) pooled() {
	s.do(func() error { return s.rig.Start(s.ctx, "") })
	time.Sleep(2 * s.Pace)
	settle.CPU()
	running := s.subject()
	s.do(running.create)
	pace := time.NewTicker(s.Pace)
	defer pace.Stop()
	s.rounds(s.Rounds, func(int) {
		<-pace.C
		warm := s.clocked(commandRunning, running.command)
		time.Sleep(s.Pace / 20)
		one := s.subject()
		total := s.clocked(createPooled, one.create)
		one.breakDown(createPooled, one.call, total)
		s.add(pooledExtra, total-warm)
		s.do(running.delete)
		running = one
	})
	s.do(running.delete)
}
