package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	lapse  = 31 * time.Second // a little more than the default Lease
	window = time.Hour
)

type stepTask = idempotency.Task[int, string]

// A workshop is one store, the servers that have been started on it, and what they did.
type workshop struct {
	t          *testing.T
	store      idempotency.Store
	journal    notebook
	log        logBook
	office     *idempotency.Guard // an operator's
	route      idempotency.Route
	unknownTTL time.Duration

	mu      sync.Mutex
	effects []string
}

func inWorkshop(t *testing.T, test func(*testing.T, *workshop)) {
	synctest.Test(t, func(t *testing.T) {
		w := &workshop{t: t, store: memory(), route: idempotency.Route{Resume: window}}
		w.office = newGuard(t, w.store, idempotency.Config{Journal: &w.journal, Logger: w.log.logger()})
		t.Cleanup(func() { time.Sleep(time.Minute) })
		test(t, w)
	})
}

func (w *workshop) done() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Join(w.effects, " ")
}

// A server handles one request.
type server struct {
	*workshop
	http.ResponseWriter
	ctx   context.Context
	wire  *wire
	woken chan struct{}
	wake  func()
	ended <-chan answer
}

// start sends the request to a new server, and returns once that has ended or stopped.
func (w *workshop) start(r *http.Request, handle func(*server), faults ...func(*wire)) *server {
	s := &server{workshop: w, wire: newWire(w.store), woken: make(chan struct{})}
	for _, fault := range faults {
		fault(s.wire)
	}
	s.wake = sync.OnceFunc(func() {
		s.wire.cut.Store(false)
		close(s.woken)
	})
	w.t.Cleanup(s.wake)
	g := newGuard(w.t, s.wire, idempotency.Config{UnknownTTL: w.unknownTTL, Journal: &w.journal, Logger: w.log.logger()})
	s.ended = serveLater(g.Middleware(w.route)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		s.ResponseWriter, s.ctx = rw, r.Context()
		handle(s)
	})), r)
	synctest.Wait()
	return s
}

func (w *workshop) send(handle func(*server)) answer { return <-w.start(pay(), handle).ended }

// freeze stops the server as a crash does, unless it is woken.
func (s *server) freeze() {
	s.wire.cut.Store(true)
	<-s.woken
}

func (s *server) act(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.effects = append(s.effects, name)
}

// step has an effect of the task's name, and then calls after, if that is given.
func (s *server) step(task stepTask, after ...func(context.Context) error) error {
	got, err := idempotency.Step(s.ctx, task, func(ctx context.Context, _ int) (string, error) {
		s.act(task.Name)
		for _, f := range after {
			return task.Name, f(ctx)
		}
		return task.Name, nil
	})
	if err == nil {
		fmt.Fprint(s, got)
	}
	return err
}

// steps ignores their errors, as a careless handler does.
func (s *server) steps(names ...string) {
	for _, name := range names {
		_ = s.step(stepTask{Name: name})
	}
}

func running(names ...string) func(*server) { return func(s *server) { s.steps(names...) } }

func freezingAfter(names ...string) func(*server) {
	return func(s *server) {
		s.steps(names...)
		s.freeze()
	}
}

func (s *server) freezeInside(context.Context) error {
	s.freeze()
	return nil
}

func (w *workshop) lookUp(id idempotency.ID) idempotency.RecordInfo {
	info, err := w.office.Lookup(w.t.Context(), id)
	require.NoError(w.t, err)
	return info
}

var errDeclined = errors.New("declined")

func withoutEffect(ctx context.Context) error {
	idempotency.Declare(ctx, idempotency.EffectNone)
	return errDeclined
}

func TestARetryGoesOnFromTheStepsThatAreDone(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.start(pay(), freezingAfter("a", "b"))
		refused(t, w.send(running("a", "b", "c")), 409, "in_progress")
		time.Sleep(lapse)
		assert.Equal(t, []idempotency.ID{payID}, listed(t, w.office, idempotency.StateInterrupted))

		resumed := w.send(running("a", "b", "c"))
		assert.Equal(t, "abc", resumed.body)
		replays(t, resumed, w.send(running("a", "b", "c")))
		assert.Equal(t, "a b c", w.done())

		steps, err := w.office.Steps(t.Context(), payID)
		require.NoError(t, err)
		require.Len(t, steps, 3)
		assert.Equal(t, []any{"c", 3, payID, idempotency.StateDone}, []any{steps[2].Operation, steps[2].Step, steps[2].StepOf, steps[2].State})
	})
}

func TestAServerErrorIsNotSavedAndTheKeyStaysBound(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		assert.Equal(t, 503, w.send(func(s *server) {
			s.WriteHeader(503)
			s.steps("a")
		}).status)
		refused(t, <-w.start(post("/charges", "k", `{"amount":1}`), running("a", "b")).ended, 422, "request_mismatch")
		stranger := post("/charges", "k", `{"amount":500}`, "Authorization", "Bearer other")
		refused(t, <-w.start(stranger, running("a", "b")).ended, 409, "caller_mismatch")

		began := time.Now()
		assert.Equal(t, "ab", w.send(running("a", "b")).body)
		assert.Zero(t, time.Since(began))
		assert.Equal(t, "a b", w.done())
	})
}

func TestALostPlainStepWaitsForAnOperator(t *testing.T) {
	for happened, want := range map[bool]string{true: "a b c", false: "a b b c"} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			w.start(pay(), func(s *server) {
				s.steps("a")
				_ = s.step(stepTask{Name: "b"}, s.freezeInside)
			})
			time.Sleep(lapse)
			id, err := idempotency.ParseID(refused(t, w.send(running("a", "b", "c")), 500, "outcome_unknown").ID)
			require.NoError(t, err)
			assert.Equal(t, []idempotency.ID{id}, listed(t, w.office, idempotency.StateUnknown))
			lost := w.lookUp(id)
			assert.Equal(t, []any{"b", 2, payID}, []any{lost.Operation, lost.Step, lost.StepOf})

			if happened {
				err = w.office.ResolveHappened(t.Context(), id, lost.Attempt, &idempotency.Response{Body: []byte(`"b"`)}, "seen")
			} else {
				_, err = w.office.ResolveDidNotHappen(t.Context(), id, lost.Attempt, "not seen")
			}
			require.NoError(t, err)
			assert.Equal(t, "abc", w.send(running("a", "b", "c")).body)
			assert.Equal(t, want, w.done())
		})
	}
}

func TestALostStepWithResumeIsSentAgainUnderTheSameKey(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		var keys []string
		charge := func(s *server) {
			_ = s.step(stepTask{Name: "charge", Resume: window}, func(ctx context.Context) error {
				key, _ := idempotency.DownstreamKey(ctx, "")
				if keys = append(keys, key); len(keys) == 1 {
					s.freeze()
				}
				return nil
			})
		}
		w.start(pay(), charge)
		time.Sleep(lapse)
		assert.Equal(t, "charge", w.send(charge).body)
		require.Len(t, keys, 2)
		assert.Equal(t, keys[0], keys[1])
	})
}

func TestAHolderThatWakesAfterItsSuccessorRunsNoStepAgain(t *testing.T) {
	for _, successor := range []func(*server){running("a", "b", "c"), freezingAfter("a", "b")} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			first := w.start(pay(), func(s *server) {
				s.steps("a")
				s.freeze()
				s.steps("b", "c")
			})
			time.Sleep(lapse)
			w.start(pay(), successor)
			first.wake()
			refused(t, <-first.ended, 409, "in_progress")
			time.Sleep(lapse)
			assert.Equal(t, "abc", w.send(running("a", "b", "c")).body)
			assert.Equal(t, "a b c", w.done())
		})
	}
}

func TestCodeThatNoLongerFitsItsStepsEndsUnknown(t *testing.T) {
	for name, changed := range map[string]func(*server){
		"renamed":   running("a", "x", "c"),
		"reordered": running("b", "a", "c"),
		"shortened": running("a"),
		"with other parameters": func(s *server) {
			s.steps("a")
			_ = s.step(stepTask{Name: "b", Params: 1})
			s.steps("c")
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorkshop(t, func(t *testing.T, w *workshop) {
				w.start(pay(), freezingAfter("a", "b"))
				time.Sleep(lapse)
				refused(t, w.send(changed), 500, "outcome_unknown")
				refused(t, w.send(running("a", "b", "c")), 500, "outcome_unknown")
				assert.Equal(t, "a b", w.done())
				assert.Regexp(t, `cannot resume.* step=\d now=.* recorded=[ab]`, w.log.String())

				_, err := w.office.ResolveDidNotHappen(t.Context(), payID, w.lookUp(payID).Attempt, "rolled back")
				require.NoError(t, err)
				assert.Equal(t, "abc", w.send(running("a", "b", "c")).body)
				assert.Equal(t, "a b c", w.done())
			})
		})
	}
}

func TestAStepWhoseResultIsGoneLeavesItsCallUnknown(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		tooLarge := stepTask{Name: "a", MaxResultBytes: 1}
		w.start(pay(), func(s *server) {
			_ = s.step(tooLarge)
			s.freeze()
		})
		time.Sleep(lapse)
		retry := func(s *server) {
			_ = s.step(tooLarge)
			s.steps("b")
		}
		assert.Contains(t, refused(t, w.send(retry), 500, "outcome_unknown").Detail, "a part of the work")
		assert.Equal(t, []idempotency.ID{payID}, listed(t, w.office, idempotency.StateUnknown))
		assert.Regexp(t, `cannot resume.* step=1 name=a`, w.log.String())

		require.NoError(t, w.office.ResolveHappened(t.Context(), payID, w.lookUp(payID).Attempt, paid, "finished by hand"))
		assert.True(t, w.send(retry).replayed())
		assert.Equal(t, "a", w.done())
	})
}

func TestAFailureWithoutEffectIsFinalOnceTheHandlerFallsBack(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		primary := stepTask{Name: "a", Errors: []error{errDeclined}}
		w.send(func(s *server) {
			_ = s.step(primary, withoutEffect)
			s.WriteHeader(503)
		})
		w.start(pay(), func(s *server) {
			_ = s.step(primary, withoutEffect)
			freezingAfter("b")(s)
		})
		assert.Equal(t, "a a b", w.done(), "until then it may be tried again")
		time.Sleep(lapse)
		assert.Equal(t, "b", w.send(func(s *server) {
			assert.ErrorIs(t, s.step(primary), errDeclined)
			s.steps("b")
		}).body)
		assert.Equal(t, "a a b", w.done())
	})
}

func TestAPausedHolderCannotTakeAnotherBranchThanItsSuccessor(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		first := w.start(pay(), func(s *server) {
			_ = s.step(stepTask{Name: "a"}, withoutEffect)
			s.freeze()
			s.steps("fallback")
		})
		time.Sleep(lapse)
		w.start(pay(), freezingAfter("a"))
		first.wake()
		refused(t, <-first.ended, 409, "in_progress")
		assert.Equal(t, "a a", w.done())
	})
}

func TestNothingFollowsAStepThatDidNotEndWell(t *testing.T) {
	timeOut := func(ctx context.Context) error {
		<-ctx.Done()
		return ctx.Err()
	}
	for name, c := range map[string]struct {
		first  func(*server)
		status int
		code   string
	}{
		"timed out": {func(s *server) { _ = s.step(stepTask{Name: "a", Timeout: time.Second}, timeOut) }, 500, "outcome_unknown"},
		"interrupted": {func(s *server) {
			_ = s.step(stepTask{Name: "a", Resume: window}, func(context.Context) error { return errOutage })
		}, 503, "interrupted"},
		"not saved": {func(s *server) {
			s.wire.once("Finish", func(func() error) error { return errOutage })
			s.steps("a")
		}, 503, "interrupted"},
		"refused": {func(s *server) {
			s.steps("a")
			s.wire.once("Claim", func(func() error) error { return errOutage })
			s.steps("b")
		}, 503, "interrupted"},
		"panicked": {func(s *server) {
			defer func() { _ = recover() }()
			_ = s.step(stepTask{Name: "a"}, func(context.Context) error { panic("boom") })
		}, 503, "interrupted"},
		"nested": {func(s *server) {
			_ = s.step(stepTask{Name: "a"}, func(ctx context.Context) error {
				return (&server{workshop: s.workshop, ctx: ctx}).step(stepTask{Name: "inner"})
			})
		}, 503, "interrupted"},
		"with a key": {func(s *server) {
			s.steps("a")
			assert.ErrorContains(t, s.step(stepTask{Name: "b", Key: "k"}), "must have none")
		}, 503, "interrupted"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorkshop(t, func(t *testing.T, w *workshop) {
				refused(t, w.send(func(s *server) {
					c.first(s)
					assert.Error(t, s.step(stepTask{Name: "fallback"}))
					idempotency.Declare(s.ctx, idempotency.EffectDone)
				}), c.status, c.code)
				assert.Equal(t, "a", w.done())
				assert.Equal(t, idempotency.StateInterrupted, w.lookUp(payID).State)
			})
		})
	}
}

func TestALostReplyToATakeOverKeepsTheSteps(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.start(pay(), freezingAfter("a"))
		time.Sleep(lapse)
		refused(t, <-w.start(pay(), running("a", "b"), func(w *wire) { w.once("TakeOver", loseReply) }).ended, 503, "interrupted")
		assert.Equal(t, "ab", w.send(running("a", "b")).body)
		assert.Equal(t, "a b", w.done())
	})
}

func TestADeclineThatATransactionalStepRecordedStaysAndIsReplayed(t *testing.T) {
	s := newShop(t, testenv.StartPostgres(t))
	h := s.guard(idempotency.Config{}).Middleware(idempotency.Route{Resume: window})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := idempotency.Step(r.Context(), stepTask{Name: "record", Transactional: true}, func(ctx context.Context, _ int) (string, error) {
			return "declined", inTx(ctx, `INSERT INTO orders (n) VALUES (1)`)
		})
		assert.NoError(t, err)
		w.WriteHeader(http.StatusPaymentRequired)
	}))
	replays(t, answer{status: serve(h, pay()).status}, serve(h, pay()))
	assert.Equal(t, http.StatusPaymentRequired, serve(h, pay()).status)
	assert.Equal(t, 1, s.orders())
}

func TestTheWindowCountsFromTheFirstAttempt(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.route.TTL, w.unknownTTL = time.Hour, 3*time.Hour
		for range 6 { // the last ends at minute 55
			w.start(pay(), freezingAfter("a"))
			time.Sleep(10 * time.Minute)
		}
		assert.Equal(t, 6, strings.Count(w.journal.verdicts(), "started")-1, "each attempt, and the step")
		refused(t, w.send(running("a", "b")), 500, "outcome_unknown")
		assert.Equal(t, idempotency.StateUnknown, w.lookUp(payID).State)

		time.Sleep(2 * time.Hour)
		_, err := w.office.ResolveDidNotHappen(t.Context(), payID, w.lookUp(payID).Attempt, "go on")
		require.NoError(t, err)
		w.start(pay(), freezingAfter("a", "b"))
		assert.Equal(t, "a b", w.done())

		time.Sleep(2 * time.Hour)
		_, err = w.office.ResolveDidNotHappen(t.Context(), payID, w.lookUp(payID).Attempt, "go on")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable, "the steps have expired")
	})
}

func TestOnlyARecordAndARouteThatBothHaveResumeResume(t *testing.T) {
	for _, c := range [][2]time.Duration{{0, window}, {window, 0}, {window, 10 * time.Minute}, {10 * time.Minute, window}} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			w.route.Resume = c[0]
			w.start(pay(), freezingAfter())
			time.Sleep(6 * time.Minute)
			w.route.Resume = c[1]
			refused(t, w.send(running()), 500, "outcome_unknown")

			_, err := w.office.ResolveDidNotHappen(t.Context(), payID, w.lookUp(payID).Attempt, "not seen")
			require.NoError(t, err)
			assert.Equal(t, 200, w.send(running()).status)
		})
	}
}

func TestAKeyThatHasExpiredRunsEveryStepAfresh(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.send(running("a", "b"))
		time.Sleep(25 * time.Hour)
		w.send(running("a", "b"))
		assert.Equal(t, "a b a b", w.done())
	})
}

func TestOnlyACallThatHasDoneNothingFreesItsKey(t *testing.T) {
	const free, saved, interrupted = "", idempotency.StateDone, idempotency.StateInterrupted
	for _, c := range []struct {
		steps        []string
		status, gets int
		declare      idempotency.Effect
		left         idempotency.State
	}{
		{nil, 400, 400, 0, free},
		{nil, 503, 503, idempotency.EffectNone, free},
		{nil, 503, 503, 0, interrupted},
		{nil, 503, 503, idempotency.EffectDone, saved},
		{[]string{"a"}, 400, 400, 0, saved},
		{[]string{"a"}, 429, 503, 0, interrupted},
		{[]string{"a"}, 307, 503, 0, interrupted},
		{[]string{"a"}, 400, 503, idempotency.EffectNone, interrupted},
		{[]string{"a"}, 400, 503, idempotency.EffectUnknown, interrupted},
	} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			w.route.Scope, w.route.Intent = idempotency.SingleCaller, &idempotency.Intent{Fields: []string{"amount"}}
			got := <-w.start(post("/charges", "", `{"amount":5}`, "Content-Type", "application/json"), func(s *server) {
				s.WriteHeader(c.status)
				s.steps(c.steps...)
				idempotency.Declare(s.ctx, c.declare)
			}).ended
			assert.Equal(t, c.gets, got.status, "%v", c)
			id := w.journal.all()[0].ID
			info, _ := w.office.Lookup(t.Context(), id)
			assert.Equal(t, c.left, info.State, "%v", c)
			if c.left == saved {
				_, err := w.office.ResolveDidNotHappen(t.Context(), id, info.Attempt, "try again")
				assert.Equal(t, c.steps != nil, errors.Is(err, idempotency.ErrNotResolvable))
			}
		})
	}
}

func TestDoResumesAfterAnErrorThatItWasNotToldOf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, runs := newGuard(t, memory(), idempotency.Config{}), 0
		task := stepTask{Name: "job", Key: "k", Resume: window, Errors: []error{errDeclined}}
		run := func(fail error) error {
			_, _, err := idempotency.Do(t.Context(), g, task, func(ctx context.Context, _ int) (string, error) {
				_, _ = idempotency.Step(ctx, stepTask{Name: "a"}, func(context.Context, int) (string, error) { runs++; return "", nil })
				return "", fail
			})
			return err
		}
		err := run(errOutage)
		assert.ErrorIs(t, err, errOutage)
		assert.ErrorIs(t, err, idempotency.ErrInterrupted)
		assert.Equal(t, errDeclined, run(errDeclined))
		assert.ErrorIs(t, run(nil), errDeclined)
		assert.Equal(t, 1, runs)
	})
}

func TestResumeAndStepRefuseWhatCannotWork(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	assert.ErrorContains(t, idempotency.Route{Resume: window, Transactional: true}.Validate(), "cannot go with Transactional")
	assert.ErrorContains(t, idempotency.Route{Resume: -1}.Validate(), "Resume")
	assert.Panics(t, func() { g.Middleware(idempotency.Route{Resume: 5*time.Minute + 30*time.Second}) })

	step := func(ctx context.Context, _ int) (string, error) {
		return idempotency.Step(ctx, stepTask{Name: "a"}, func(context.Context, int) (string, error) { return "ran", nil })
	}
	_, err := step(t.Context(), 0)
	assert.ErrorContains(t, err, "has Resume")
	_, _, err = idempotency.Do(t.Context(), g, stepTask{Name: "job", Key: "plain"}, step)
	assert.ErrorContains(t, err, "has Resume")

	ran := 0
	_, _, err = idempotency.Do(t.Context(), g, stepTask{Name: "job", Key: "long", Resume: window}, func(ctx context.Context, _ int) (string, error) {
		for range 1002 {
			if _, err := step(ctx, 0); err == nil {
				ran++
			}
		}
		return "", nil
	})
	assert.ErrorContains(t, err, "at most 1000 steps")
	assert.Equal(t, 1000, ran)
}

// A claimsOnly store takes no renewal and no result until it is back.
type claimsOnly struct {
	idempotency.Store
	back time.Time
}

func (claimsOnly) Renew(context.Context, idempotency.Write) error { return errors.New("cut off") }

func (s claimsOnly) Finish(ctx context.Context, w idempotency.Write) error {
	if time.Now().Before(s.back) {
		return errors.New("cut off")
	}
	return s.Store.Finish(ctx, w)
}

func TestAnAttemptThatMayHaveBeenOvertakenWithholdsAnUnsavedResult(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		store := claimsOnly{w.store, time.Now().Add(2 * lapse)}
		cutOff, err := idempotency.New(store, idempotency.Config{Logger: w.log.logger()})
		require.NoError(t, err)
		task := stepTask{Name: "checkout", Key: "k", Resume: window}

		got, _, err := idempotency.Do(t.Context(), cutOff, task, func(context.Context, int) (string, error) {
			time.Sleep(lapse)
			second, _, err := idempotency.Do(t.Context(), w.office, task, func(context.Context, int) (string, error) { return "second", nil })
			assert.NoError(t, err)
			assert.Equal(t, "second", second)
			return "first", nil
		})
		assert.ErrorIs(t, err, idempotency.ErrInterrupted)
		assert.Empty(t, got)
	})
}
