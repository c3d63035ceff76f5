// Package idemtest answers "what if this is called twice?" for your own handler, in a test that needs no server.
//
// [Check] plays one request many times, in the virtual time of [testing/synctest]. Each time it puts a fault in another
// place: it crashes the service before and after each effect and each write to the store, fails each effect before and after
// it lands, fails each look-up, drops the answer, and sends a duplicate. It then retries as a well-behaved client would,
// and counts the effects.
package idemtest

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// A Service is the code under test. It needs Start and Request, or else Call.
type Service struct {
	// Start returns the service's routes. It is called again at each restart, with a new guard on the
	// same store. So make in it what a restart would lose, and make outside it what would last.
	Start func(*idempotency.Guard) http.Handler

	// Request returns the request, with its key. It is called for each attempt, and must make a new body each time.
	// The values of its context are kept, and its deadline is not.
	Request func() *http.Request

	// OtherRequest, if set, returns the same request with the same key, from another caller. That caller must be
	// refused, or have effects of their own.
	OtherRequest func() *http.Request

	// Call and OtherCall take the place of the three above for work that goes through [idempotency.Do].
	// A nil error is a success. Any other is retried, as a queue would, unless it is replayed or refuses the call for good.
	// A message that is parked for a person is no success, so return its error.
	Call, OtherCall func(context.Context, *idempotency.Guard) error

	// Config is the guard's. By default it logs nothing.
	Config idempotency.Config

	// Store is for transactional work. The default is a memory store. It must be empty, so open it in the
	// function that returns this Service, and close it with [World.Cleanup].
	Store idempotency.Store

	// Faults is how many faults a scenario may have, from 1 to 3. The default is 1. With more, the recovery meets
	// faults too, and the number of scenarios is raised to about that power.
	// A failing look-up may follow a single fault even at the default, as only a fault makes a look-up run.
	Faults int

	// Undoes names the effects that take another back, as in {"refund": "charge"}. An effect that
	// is undone counts as not having happened, and to undo one that did not happen is a finding.
	Undoes map[string]string

	// Accept names the findings that are intended, such as "FALSE SUCCESS mail" for a mail that may be lost.
	// Each finding ends with its name. An accepted one is in none of the Report's counts, and hides no other.
	Accept []string
}

// A Report says how the scenarios ended. Each count is of scenarios.
type Report struct {
	// Duplicates had an effect more often than a run without faults has it, or one that such a run lacks.
	Duplicates int

	// FalseSuccesses told the client of a success, and lack an effect.
	FalseSuccesses int

	// FalseRefusals told the client that its request was refused, with a 4xx, though an effect had landed.
	FalseRefusals int

	// Leaks gave the other caller a success without effects of their own.
	Leaks int

	// Stuck left the client with an unknown outcome or a replayed 5xx. That is safe, but needs a person.
	Stuck int

	scenarios      []scenario
	hasOtherCaller bool
}

// Check explores the service that setup returns, and fails the test on anything but a safe end or a stuck one.
// Each finding comes with the events that led to it, and a likely cure or the possible causes.
// The log, which go test -v shows, has the stuck ones and a table of all scenarios.
//
// setup is called afresh for each scenario, inside a synctest bubble. Make your fakes in it: they outlive a crash.
func Check(t *testing.T, setup func(*World) Service) {
	t.Helper()
	report := Explore(t, setup)
	t.Log("\n" + report.table())
	for _, f := range report.findings() {
		if f.outcome == stuck {
			t.Log("\n" + f.String())
		} else if f.outcome != unchecked { // which Explore has reported
			t.Error("\n" + f.String())
		}
	}
}

// Explore is [Check] without its judgement. It fails the test only if the service cannot be explored, as when the request
// has no effect even without a fault, or if a check could not be made, as the counts would then prove nothing.
func Explore(t *testing.T, setup func(*World) Service) Report {
	t.Helper()
	report, err := explore(t, setup)
	if err != nil {
		t.Fatal("idemtest:", err)
	}
	for _, f := range report.findings() {
		if f.outcome == unchecked {
			t.Error("\n" + f.String())
		}
	}
	return report
}

// String returns the table of scenarios, and the findings.
func (r Report) String() string {
	parts := []string{r.table()}
	for _, f := range r.findings() {
		parts = append(parts, f.String())
	}
	return strings.Join(parts, "\n")
}

// Run calls fn once inside a guarded call of its own, so that a step's function or a piece of a handler can be unit-tested:
// [idempotency.DownstreamKey], [idempotency.Declare] and [idempotency.Step] work with its context.
//
// It returns fn's error, and what the guard makes of it: [idempotency.EffectDone] for a result that is saved,
// [idempotency.EffectNone] if the next attempt would run afresh, and else [idempotency.EffectUnknown].
//
// The rules are those of a [idempotency.Do] whose task has Resume and lists no Errors. So a plain error gives
// EffectUnknown, where a Do without Resume would save it and replay it.
func Run(t testing.TB, fn func(context.Context) error) (idempotency.Effect, error) {
	t.Helper()
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), quiet(idempotency.Config{}))
	if err != nil {
		t.Fatal(err)
	}
	var failure error
	task := idempotency.Task[struct{}, struct{}]{Name: "test", Key: t.Name(), Resume: time.Hour}
	_, out, _ := idempotency.Do(t.Context(), guard, task, func(ctx context.Context, _ struct{}) (struct{}, error) {
		failure = fn(ctx)
		return struct{}{}, failure
	})
	switch out.Verdict {
	case idempotency.VerdictRan:
		return idempotency.EffectDone, failure
	case idempotency.VerdictNoEffect:
		return idempotency.EffectNone, failure
	default:
		return idempotency.EffectUnknown, failure
	}
}
