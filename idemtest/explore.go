package idemtest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	maxFaults    = 3
	maxScenarios = 100_000

	// afterwards is how long a scenario goes on once its clients have ended, for work that the handler left behind.
	afterwards = 10 * time.Minute

	// realLimit is how long a scenario may take on the real clock. Only one whose virtual clock has stopped comes near it.
	realLimit = 30 * time.Second
)

type explorer struct {
	t       *testing.T
	setup   func(*World) Service
	service Service // the last one, for its settings
	normal  trace   // of the run without faults
	report  Report
}

func (e *explorer) explore() {
	e.t.Helper()
	e.t.Context().Done() // made on first use, it would belong to one bubble, and be fatal to use in the next
	e.normal = e.play(plan{})
	if len(e.normal.effects) == 0 || e.normal.answers[0].kind == tryAgain {
		e.t.Fatalf("idemtest: without any fault, the request must end and have an effect, which a fake reports with World.Effect:\n%s",
			strings.Join(e.normal.events, "\n"))
	}
	e.branch(plan{}, e.normal)
	if e.service.OtherRequest != nil || e.service.OtherCall != nil {
		e.branch(plan{other: true}, e.play(plan{other: true}))
	}
}

// branch judges a scenario, and plays each that has one more fault, at a point that came after its last.
func (e *explorer) branch(p plan, played trace) {
	e.t.Helper()
	if e.report.add(judge(p, &played, &e.normal)); len(e.report.scenarios) > maxScenarios {
		e.t.Fatalf("idemtest: there are more than %d scenarios: lower Service.Faults", maxScenarios)
	}
	if len(p.faults) == max(e.service.Faults, 1) {
		return
	}
	for _, at := range played.ahead {
		for _, s := range strikesAt[at.kind] {
			next := plan{faults: append(slices.Clip(p.faults), fault{s, at}), other: p.other}
			e.branch(next, e.play(next))
		}
	}
}

// play plays one scenario in a bubble of its own.
func (e *explorer) play(p plan) (played trace) {
	e.t.Helper()
	ended := make(chan error, 1)
	go func() {
		err := errors.New("it ended the test")
		defer func() {
			// A crashed handler stays blocked, which synctest reports by a panic once the scenario is over.
			if why := recover(); why != nil && err != nil {
				err = fmt.Errorf("%v", why)
			}
			ended <- err
		}()
		synctest.Test(e.t, func(t *testing.T) { played, err = e.playInBubble(t, p) })
	}()
	select {
	case err := <-ended:
		if err != nil {
			e.t.Fatalf("idemtest: %v: %v", p, err)
		}
	case <-time.After(realLimit):
		e.t.Fatalf("idemtest: %v: virtual time has stopped. Something waits for a sync.Mutex, the network or the test's own context, "+
			"as when a fake holds its lock while it calls World.Effect: a crash never releases that. Take the lock inside Effect's function", p)
	}
	return played
}

func (e *explorer) playInBubble(t *testing.T, p plan) (trace, error) {
	w := &World{t: t, starting: make(chan struct{}, 1), visits: map[point]int{}, began: time.Now()}
	w.service = e.setup(w)
	e.service = w.service
	store := cmp.Or[idempotency.Store](w.service.Store, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
	w.store = &sharedStore{Store: store, world: w, claims: map[idempotency.ID]*claim{}, transactions: map[idempotency.Tx]*transaction{}}
	if err := w.service.validate(); err != nil {
		return trace{}, err
	}
	if p.other {
		w.play(plan{})
	}
	played := w.play(p)
	w.kill(w.current)
	return played, nil
}

// play serves one caller.
func (w *World) play(p plan) (played trace) {
	w.locked(func() { w.plan, w.struck, w.trace, w.visits, w.began = p, 0, trace{}, map[point]int{}, time.Now() })
	w.retryUntilItEnds()
	time.Sleep(afterwards)
	w.clients.Wait()
	w.locked(func() { played = w.trace })
	return played
}

func (s *Service) validate() error {
	switch {
	case s.Call == nil && (s.Start == nil || s.Request == nil || s.OtherCall != nil),
		s.Call != nil && (s.Start != nil || s.Request != nil || s.OtherRequest != nil):
		return errors.New("the Service needs Start and Request, or else Call, and the other caller in the same form")
	case s.Faults < 0 || s.Faults > maxFaults:
		return fmt.Errorf("Service.Faults is %d: want 1 to %d", s.Faults, maxFaults)
	}
	_, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), s.Config)
	return err
}
