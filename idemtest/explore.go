package idemtest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	maxFaults    = 3
	maxScenarios = 100_000

	// afterwards is how long a scenario goes on once its clients have ended and its faults are over, for background work.
	afterwards = 10 * time.Minute

	// maxPlays is how often a scenario is played until its faults strike. Work in parallel may take another course.
	maxPlays = 3
)

// newYear is crossed by the first retry, so that a key with the minute, hour, day, week, month or year in it changes.
var newYear = time.Date(2001, time.January, 1, 0, 0, 0, 0, time.UTC)

type explorer struct {
	t       *testing.T
	setup   func(*World) Service
	service Service        // the last one, for its settings
	hurry   map[point]bool // where a duplicate waits for a mutex
	report  Report
}

// explore returns an error if the service cannot be explored.
func explore(t *testing.T, setup func(*World) Service) (Report, error) {
	t.Context().Done() // made on first use, it would belong to one bubble, and be fatal to use in the next
	e := explorer{t: t, setup: setup, hurry: map[point]bool{}}
	normal, err := e.playWithoutFaults()
	if err != nil {
		return Report{}, err
	}
	j := &judge{normal: &normal, service: e.service, swallowed: map[string]bool{}}
	if err := e.branch(j, plan{}, normal); err != nil || e.service.OtherRequest == nil && e.service.OtherCall == nil {
		return e.report, err
	}
	e.report.hasOtherCaller = true
	other, err := e.play(plan{other: true})
	if err == nil {
		err = e.branch(j, plan{other: true}, other)
	}
	return e.report, err
}

// playWithoutFaults returns the run that the others are compared with.
func (e *explorer) playWithoutFaults() (trace, error) {
	normal, err := e.play(plan{})
	switch {
	case err != nil:
		return normal, err
	case normal.tooLate != "":
		return normal, fmt.Errorf("without any fault, %q is called with a context that has ended, so a real provider would never get it. "+
			"Finish it before the handler returns:\n%s", normal.tooLate, normal.story())
	case len(normal.effects) == 0 || normal.answers[0].kind == tryAgain:
		return normal, fmt.Errorf("without any fault, the request must end and have an effect, which a fake reports with World.Effect:\n%s", normal.story())
	case !normal.claimed && !normal.effects[0].record.IsZero():
		return normal, errors.New("the service uses a guard of its own, whose store idemtest cannot crash or keep. Use the guard that Start or Call is given")
	}
	again, err := e.play(plan{})
	if err == nil && (len(again.effects) != len(normal.effects) || again.answers[0].kind != normal.answers[0].kind) {
		err = fmt.Errorf("two runs without any fault differ, so something outlasts a scenario. "+
			"Make the fakes in the setup function, and the request and its body in Request.\nThe first:\n%s\nThe second:\n%s", normal.story(), again.story())
	}
	return normal, err
}

// branch judges a scenario, and plays each that has one more fault, at a point that came after its last.
// It goes no further than a scenario that fails, so that a finding never blames a fault that played no part.
func (e *explorer) branch(j *judge, p plan, played trace) error {
	s := j.judge(p, &played)
	if e.report.add(s); len(e.report.scenarios) > maxScenarios {
		return fmt.Errorf("there are more than %d scenarios: lower Service.Faults", maxScenarios)
	}
	failed := s.outcome.fails() && (s.outcome != unchecked || s.subject == "other caller")
	if failed || played.outage || played.struck < len(p.faults) {
		return nil
	}
	for _, at := range played.ahead {
		limit := max(e.service.Faults, 1)
		if at.kind.isLookUp() { // which runs only after a fault
			limit = max(limit, 2)
		}
		if len(p.faults) >= limit {
			continue
		}
		for _, s := range strikesAt[at.kind] {
			next := plan{faults: append(slices.Clip(p.faults), fault{s, at}), other: p.other}
			played, err := e.play(next)
			if err == nil {
				err = e.branch(j, next, played)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *explorer) play(p plan) (played trace, err error) {
	at, duplicates := p.duplicateAt()
	for range maxPlays {
		p.hurried = duplicates && e.hurry[at]
		if played, err = e.playOnce(p); errors.Is(err, errDuplicateWaits) {
			e.hurry[at], p.hurried = true, true
			played, err = e.playOnce(p)
		}
		if err != nil {
			return played, fmt.Errorf("%v: %w", p, err)
		}
		if played.struck == len(p.faults) {
			break
		}
	}
	return played, nil
}

// playOnce plays a scenario in a bubble of its own.
func (e *explorer) playOnce(p plan) (trace, error) {
	var (
		world  atomic.Pointer[World]
		played trace
	)
	ended := make(chan error, 1)
	go func() {
		err := errors.New("the setup function ended the test")
		defer func() {
			// A crashed handler stays blocked, which synctest reports by a panic once the scenario is over.
			if why := recover(); why != nil && err != nil && !strings.Contains(fmt.Sprint(why), "main bubble goroutine has exited") {
				err = fmt.Errorf("%v", why)
			}
			ended <- err
		}()
		synctest.Test(e.t, func(t *testing.T) {
			time.Sleep(time.Until(newYear) - firstPause/2)
			w := newWorld(t)
			world.Store(w)
			played, err = w.playScenario(e.setup, p)
		})
	}()
	if err := await(ended, &world, p); err != nil {
		return trace{}, err
	}
	e.service = world.Load().service
	return played, nil
}

func (w *World) playScenario(setup func(*World) Service, p plan) (trace, error) {
	w.service = setup(w)
	w.store = share(cmp.Or[idempotency.Store](w.service.Store, idempotency.NewMemoryStore(idempotency.MemoryConfig{})), w)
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
	w.locked(func() {
		w.plan, w.trace, w.visits, w.began, w.lastStruck = p, trace{}, map[point]int{}, time.Now(), time.Now()
	})
	w.retryUntilItEnds()
	w.runOn()
	w.clients.Wait()
	w.locked(func() { played = w.trace })
	return played
}

// runOn keeps the service running after the client has its answer, and starts it again if it crashes, as a supervisor would.
func (w *World) runOn() {
	for end := time.Now().Add(afterwards); time.Now().Before(end); {
		select {
		case <-w.alive().dead:
			time.Sleep(firstPause)
		case <-time.After(time.Until(end)):
		}
		w.locked(func() {
			if w.struck == 0 {
				return
			}
			over := w.lastStruck
			if w.outage {
				over = over.Add(outage)
			} else if w.plan.faults[w.struck-1].mishap == silence {
				over = over.Add(longestSilence)
			}
			if over.Add(afterwards).After(end) {
				end = over.Add(afterwards)
			}
		})
	}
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
