package idempotency

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/lossless"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/storage/counted"
)

// A Task is one call of a function through [Do]. P is the type of its parameters
// and R of its result. Both are kept as JSON, so a task is refused if JSON would lose a
// part of either, such as an unexported field. Tag a field `json:"-"` if it does not matter.
type Task[P, R any] struct {
	// Name is the action, such as "send_email". It is required.
	Name string

	// Scope says who the caller is. Without it all callers share the keys, and
	// one who sends the same key and Params gets the result of another.
	Scope string

	// Key names this piece of work among the caller's: a message id, a job id.
	// The same key with another Name or other Params gives [ErrRequestMismatch].
	Key string

	// Intent derives the key from Params, and wins over Key. It needs Scope, and
	// has no Headers. Its name defaults to the task's.
	Intent *Intent

	// Labels are more members of Params for the journal, to search by, as in [Route].
	Labels []string

	// Params are passed to the function and to Reconcile.
	Params P

	// Reconcile reads the target's own record when a retry meets an unknown
	// outcome. It returns the result if the effect took place, or
	// [ErrDidNotHappen] if it is sure that it did not.
	Reconcile func(context.Context, P) (R, error)

	// ReadBeforeWrite and Transactional are as in [Route].
	ReadBeforeWrite, Transactional bool

	// Resume is as in [Route]. An error of the function is then not saved, unless it is
	// one of Errors, and comes back wrapped in an [ErrInterrupted].
	Resume time.Duration

	// Errors are the failures whose outcome you know, such as a declined card. One that matches
	// any of them under [errors.Is] is saved, and its replay matches too. They are told apart by their text.
	Errors []error

	// These override [Config] unless they are zero.
	TTL, Wait, Timeout, Settle time.Duration

	// MaxResultBytes bounds the JSON that is kept. Retries of a call with a longer
	// result get [ErrResponseNotKept]. The default is 4 MiB, and the most is 128 MiB.
	MaxResultBytes int64
}

// A ReplayedError is the error that an earlier call of the function returned.
type ReplayedError struct {
	Message string
	matches []error
}

func (e *ReplayedError) Error() string { return e.Message }

// Unwrap returns those of [Task.Errors] that the original error matched.
func (e *ReplayedError) Unwrap() []error { return e.matches }

// Do calls fn once for the task's key, and gives every later call the same
// result. It is the guard for what is not HTTP: a tool, a queue consumer, a job.
//
// An error from fn is returned as it is. It is saved like a 500, and later calls get it as a
// [*ReplayedError]. But if the task has an Intent or a Reconcile hook, it leaves the outcome
// unknown, unless it is one of [Task.Errors] or fn has called [Declare]. A context error, a timeout
// or a broken connection always does, and comes back wrapped in an [ErrOutcomeUnknown].
// The guard's own errors are of type [*Error].
func Do[P, R any](ctx context.Context, g *Guard, task Task[P, R], fn func(context.Context, P) (R, error)) (R, Outcome, error) {
	var zero R
	call, err := task.call()
	if err != nil {
		if refusal, ok := errors.AsType[*Error](err); ok {
			g.Refuse(ctx, call, refusal)
		}
		return zero, Outcome{}, err
	}

	value, out, refusal, err := task.run(ctx, g, call, fn)
	if refusal != nil {
		return value, out, refusal
	}
	return value, out, err
}

// run keeps the guard's own answer apart from an error of the function, which may be another call's refusal.
func (t *Task[P, R]) run(ctx context.Context, g *Guard, call Call, fn func(context.Context, P) (R, error)) (R, Outcome, *Error, error) {
	var value, zero R
	var failure error
	out, err := g.Run(ctx, call, func(ctx context.Context) Result {
		value, failure = fn(ctx, t.Params)
		if failure != nil {
			return t.failed(failure)
		}
		res, err := t.succeeded(value)
		if err != nil {
			g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a result cannot be replayed, as JSON cannot hold it",
				slog.String("id", holderFrom(ctx).id.String()), slog.Any("error", err))
		}
		return res
	})
	switch refusal, _ := errors.AsType[*Error](err); {
	case refusal != nil && refusal.Is(ErrInterrupted) && refusal.Err == nil:
		return zero, out, refusal.because(failure), nil
	case err != nil:
		return zero, out, refusal, err
	case out.Verdict == VerdictUnknown && out.Unexplained && call.step == nil:
		return value, out, nil, failure
	case out.Verdict == VerdictUnknown:
		return value, out, NewError(ErrOutcomeUnknown, out.ID,
			"The call may have taken effect. Do not repeat it under a new key.").because(failure), nil
	case out.Verdict == VerdictInterrupted:
		return value, out, interrupted(out.ID).because(failure), nil
	case out.Verdict == VerdictRan || out.Verdict == VerdictNoEffect:
		return value, out, nil, failure
	}
	value, err = t.decode(out)
	if unfit, ok := err.(*Error); ok { //nolint:errorlint // a replayed error may wrap one
		return value, out, unfit, nil
	}
	return value, out, nil, err
}

func (t *Task[P, R]) call() (Call, error) {
	call := Call{
		Front: frontDo, Operation: t.Name, Scope: t.Scope, Key: t.Key, Endpoint: sha256.Sum256([]byte(t.Name)),
		ReadBeforeWrite: t.ReadBeforeWrite, Transactional: t.Transactional, Resume: t.Resume,
		TTL: t.TTL, Wait: t.Wait, Timeout: t.Timeout, Settle: t.Settle,
	}
	if err := t.validate(); err != nil {
		return call, err
	}
	intent := t.Intent
	switch {
	case intent == nil && t.Key == "":
		return call, NewError(ErrKeyMissing, ID{}, "The task has neither a Key nor an Intent, so nothing ran.")
	case intent != nil && t.Scope == "":
		return call, NewError(ErrScopeMissing, ID{}, "A task with an Intent needs a Scope, so nothing ran.")
	case intent != nil:
		named := *intent
		named.Name = cmp.Or(named.Name, t.Name)
		intent, call.Operation, call.Key = &named, named.Name, ""
	}

	params, err := lossless.Params(&t.Params)
	if err != nil {
		return call, fmt.Errorf("idempotency: Task.Params: %w", err)
	}
	if err := call.identify(params, intent, t.Labels); err != nil {
		return call, err
	}
	if t.Reconcile != nil {
		call.Reconcile = func(ctx context.Context) (Result, error) {
			found, err := t.Reconcile(ctx, t.Params)
			if err != nil {
				return Result{}, err
			}
			res, err := t.succeeded(found)
			if res.NotKept {
				return Result{}, fmt.Errorf("idempotency: the result that Reconcile found cannot be kept: %w", cmp.Or(err, errors.New("it is too large")))
			}
			return res, nil
		}
	}
	return call, nil
}

func (t *Task[P, R]) validate() error {
	var errs []error
	if t.Name == "" {
		errs = append(errs, errors.New("idempotency: Task.Name is empty"))
	}
	if t.MaxResultBytes < 0 || t.MaxResultBytes > settings.ResponseBytesLimit {
		errs = append(errs, fmt.Errorf("idempotency: Task.MaxResultBytes is %d: want 0 to 128 MiB", t.MaxResultBytes))
	}
	if slices.Contains(t.Errors, nil) {
		errs = append(errs, errors.New("idempotency: Task.Errors has a nil error"))
	}
	if err := lossless.CheckResult[R](); err != nil {
		errs = append(errs, fmt.Errorf("idempotency: the task's result: %w", err))
	}
	return errors.Join(append(errs, validateLabels("Task", t.Labels), t.Intent.validate())...)
}

// succeeded returns the result to save. With an error, that says only that the function ran.
func (t *Task[P, R]) succeeded(value R) (Result, error) {
	body, err := lossless.Result(&value)
	return Result{Status: http.StatusOK, Body: body, NotKept: err != nil || int64(len(body)) > t.limit()}, err
}

// failed saves an error's text as the body, and the Errors that it matches as the meta.
func (t *Task[P, R]) failed(err error) Result {
	res := Result{Status: http.StatusInternalServerError, Body: []byte(clip(err.Error(), int(t.limit())))}
	for _, known := range t.Errors {
		if errors.Is(err, known) {
			res.Meta = counted.Append(res.Meta, known.Error())
		}
	}
	switch {
	case errors.Is(err, ErrOutcomeUnknown), errors.Is(err, ErrCommitUnknown), errors.Is(err, ErrInterrupted),
		errors.Is(err, ErrRecordUnreadable), errors.Is(err, ErrNoTransactions), effect.Relayed(err):
		res.Effect = EffectUnknown
	case t.Transactional && (effect.CutShort(err) || errors.Is(err, ErrNestedTransaction)):
		res.Effect = EffectNone
	case effect.CutShort(err):
		res.Effect = EffectUnknown
	case len(res.Meta) > 0:
		res.Effect = EffectDone
	}
	return res
}

func (t *Task[P, R]) limit() int64 { return cmp.Or(t.MaxResultBytes, settings.MaxResponseBytes) }

func (t *Task[P, R]) decode(out Outcome) (value R, err error) {
	res := &out.Result
	if res.failed() {
		replayed := &ReplayedError{Message: string(res.Body)}
		for d := (counted.Reader{Rest: res.Meta}); len(d.Rest) > 0; {
			text := string(d.Counted())
			if i := slices.IndexFunc(t.Errors, func(e error) bool { return e.Error() == text }); i >= 0 {
				replayed.matches = append(replayed.matches, t.Errors[i])
			}
		}
		return value, replayed
	}
	if len(res.Body) > 0 {
		if err := json.Unmarshal(res.Body, &value); err != nil {
			var zero R
			return zero, NewError(ErrRecordUnreadable, out.ID,
				"The call ran, but its saved result does not fit the task's result type. Do not repeat it.").because(err)
		}
	}
	return value, nil
}
