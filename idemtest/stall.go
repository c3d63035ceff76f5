package idemtest

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Virtual time moves only while every goroutine of the bubble waits for something inside it. This file
// finds out, from the runtime's dump of the goroutines, when and why it has stopped.

const (
	// lookEvery is how often a scenario's progress is checked, on the real clock.
	lookEvery = 25 * time.Millisecond

	// stallLimit is how long nothing may move, on the real clock, before a scenario is given up.
	stallLimit = time.Second

	// realLimit is how long a scenario may take on the real clock, if it may be waiting for its database.
	realLimit = 30 * time.Second
)

var goroutineHeader = regexp.MustCompile(`^goroutine \d+ [^\[\n]*\[([^,\]]+)[^\n]*synctest bubble (\d+)`)

var errDuplicateWaits = errors.New("the duplicate waits for a mutex")

// await waits for a scenario's end, and gives the scenario up if its clock has stopped.
func await(ended <-chan error, world *atomic.Pointer[World], p plan) error {
	_, duplicates := p.duplicateAt()
	var (
		last     stall
		progress int64
	)
	began := time.Now()
	for moved, pause := began, lookEvery; ; {
		select {
		case err := <-ended:
			return cmp.Or(world.Load().misuse(), err)
		case <-time.After(pause):
		}
		w := world.Load()
		if w == nil {
			continue
		}
		if now := w.progress.Load(); now != progress && time.Since(began) < realLimit {
			progress, moved, last = now, time.Now(), stall{}
			continue
		}
		// A dump stops the whole test binary for a while, so it is taken early only where that can save the scenario.
		canHurry, overdue := duplicates && !p.hurried && progress > 0, time.Since(moved) >= stallLimit
		if !canHurry && !overdue {
			continue
		}
		now := stallOf(w.bubble)
		switch stopped := now.stacks != "" && now == last && !now.database; {
		case stopped && now.mutex && canHurry:
			return errDuplicateWaits
		case stopped && overdue, time.Since(began) > realLimit:
			return cmp.Or(w.misuse(), now.err())
		}
		last, pause = now, min(2*pause, stallLimit)
	}
}

// currentBubble names the caller's bubble, and is empty outside one.
func currentBubble() string {
	var stack [128]byte
	if m := goroutineHeader.FindSubmatch(stack[:runtime.Stack(stack[:], false)]); m != nil {
		return string(m[2])
	}
	return ""
}

// checkBubble turns away a call from outside the scenario. To touch one of the scenario's channels from there would end the test binary.
func (w *World) checkBubble(name string) error {
	// A bubble's clock starts in the year 2000, and to read it is far cheaper than currentBubble.
	if time.Now().Year() < 2020 {
		return nil
	}
	err := fmt.Errorf("%q was reported from outside the scenario, as by a server or a worker that was started before it. "+
		"Start workers in Service.Start, and serve a fake HTTP provider with World.Transport", name)
	w.misused(err)
	return err
}

// A stall is the goroutines that keep virtual time from moving.
type stall struct {
	stacks                   string
	mutex, server, otherWait bool
	database                 bool // or any other socket that is not net/http's
}

// stallOf returns the zero stall if a goroutine of the bubble is running.
func stallOf(bubble string) (s stall) {
	var stacks []string
	for stack := range strings.SplitSeq(allStacks(), "\n\n") {
		m := goroutineHeader.FindStringSubmatch(stack)
		if m == nil || m[2] != bubble || strings.Contains(m[1], "(durable)") {
			continue
		}
		switch state := m[1]; {
		case strings.Contains(state, "Mutex"):
			s.mutex = true
		case state == "IO wait" && strings.Contains(stack, "\ncreated by net/http"):
			s.server = true
		case state == "IO wait":
			s.database = true
		case strings.HasPrefix(state, "chan "), strings.HasPrefix(state, "select"), strings.HasPrefix(state, "sync."):
			s.otherWait = true
		default:
			return stall{}
		}
		stacks = append(stacks, stack)
	}
	slices.Sort(stacks)
	s.stacks = strings.Join(stacks, "\n\n")
	return s
}

func allStacks() string {
	for size := 4 << 20; ; size *= 4 {
		dump := make([]byte, size)
		if n := runtime.Stack(dump, true); n < size {
			return string(dump[:n])
		}
	}
}

func (s stall) err() error {
	var cause string
	switch {
	case s.server:
		cause = "A real HTTP server or connection is open. Serve the fake provider with World.Transport, in place of httptest.NewServer."
	case s.database:
		cause = "A goroutine waits for the network, as for a lock in the database."
	case s.mutex:
		cause = "A goroutine waits for a mutex whose holder sleeps, or has crashed. In a fake, take the lock inside Effect's function. " +
			"In the service, make the lock in Service.Start, so that a restart frees it; if its holder must sleep, use a channel as the lock."
	case s.otherWait:
		cause = "A goroutine waits for a channel or a context from outside the scenario. Make it in the setup function, and use World.Context, not the test's."
	default:
		return errors.New("the scenario has not ended: a goroutine may be in a loop that never waits")
	}
	return fmt.Errorf("virtual time has stopped. %s\nThese goroutines wait:\n\n%s", cause, s.stacks)
}
