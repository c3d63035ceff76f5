// Package command guards a command: it is the front behind "idem run".
package command

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/child"
)

// The exit statuses that are never a command's. The numbers are those of sysexits.h.
const (
	ExitUsage    = 64
	ExitMismatch = 65
	ExitUnknown  = 70
	ExitTryAgain = 75
)

// The exit statuses of a command that did not start, as a shell gives them.
const (
	exitNotExecutable = 126
	exitNotFound      = 127
)

var errStillRunning = errors.New("a process of an earlier attempt is still running")

// A Caller is what the command inherits.
type Caller struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Env            []string
}

// An Ending is what is left to tell the caller, who has had the output.
type Ending struct {
	Status int
	Notes  []string // lines for standard error, not yet safe to print
	ID     idempotency.ID
}

// NothingRan is the ending of a call that err kept from running.
func NothingRan(err error) Ending {
	return Ending{Status: ExitTryAgain, Notes: []string{"nothing ran: " + err.Error()}}
}

// A runner is one call of Run.
type runner struct {
	ctx     context.Context // ends at the first signal, unlike the work's
	guard   *idempotency.Guard
	spec    Spec
	caller  Caller
	signals <-chan os.Signal

	interrupted bool
	outputs     []*output // which may still be on their way to the caller
	ran         process
	startErr    error
	notes       []string
}

// Run runs the command of a valid spec, or answers with what became of an earlier run.
func Run(ctx context.Context, guard *idempotency.Guard, spec Spec, caller Caller) Ending {
	signals, stop := child.CatchSignals()
	defer stop()
	r := &runner{ctx: ctx, guard: guard, spec: spec, caller: caller, signals: signals}
	call := spec.call()
	if spec.Check != "" {
		call.Reconcile, call.ReadBeforeWrite = r.lookUp, spec.ReadBeforeWrite
	}
	out, err := guard.Run(ctx, call, r.run)
	r.awaitOutputs()

	var status int
	switch {
	case err != nil:
		status = r.refuse(err)
	case r.startErr != nil:
		r.notef("nothing ran, as the command did not start: %v", r.startErr)
		status = startStatus(r.startErr)
	case out.Verdict == idempotency.VerdictUnknown && out.Unexplained:
		r.notef("the command failed, but may have had its effect, so a repeat will not simply run it (record %s)", out.ID)
		status = r.commandStatus(r.ran.status)
	case out.Verdict == idempotency.VerdictUnknown:
		r.notef("the outcome is unknown: the command was cut short (%s), and may have had its effect", r.ran.how)
		status = ExitUnknown
	case out.Verdict == idempotency.VerdictReplayed || out.Verdict == idempotency.VerdictReconciled:
		status = r.replay(out)
	default:
		status = r.commandStatus(r.ran.status)
	}
	return Ending{Status: status, Notes: r.notes, ID: out.ID}
}

// run is the guarded work.
func (r *runner) run(ctx context.Context) idempotency.Result {
	id, _ := idempotency.IDFromContext(ctx)
	if unlock, err := shareLock(id); err == nil {
		defer func() { unlock(r.ran.killed) }()
	} else if r.spec.AbsentExit != 0 {
		r.notef("a later check cannot know whether this command is still running: %v", err)
	}
	cmd := exec.Command(r.spec.Args[0], r.spec.Args[1:]...)
	cmd.Stdin = r.caller.Stdin
	r.ran, r.startErr = r.execute(ctx, cmd, r.caller.Stdout)

	res := r.ran.encode()
	switch {
	case r.startErr != nil:
		res = idempotency.Result{Status: http.StatusServiceUnavailable}
		idempotency.Declare(ctx, idempotency.EffectNone) // which holds even if the time has run out
	case r.ran.killed:
		res.Effect = idempotency.EffectUnknown
	case slices.Contains(r.spec.NoEffectExits, r.ran.status):
		res.Effect = idempotency.EffectNone
	}
	res.Text = r.ran.words()
	return res
}

// lookUp asks the check. Only its own word, while nothing is left to act, counts as absent.
func (r *runner) lookUp(ctx context.Context) (idempotency.Result, error) {
	id, _ := idempotency.IDFromContext(ctx)
	running := mayBeRunning(id) // first, as a process could act after the check has looked, and then end
	p, err := r.execute(ctx, child.Shell(r.spec.Check), io.Discard)
	switch {
	case err != nil:
		return idempotency.Result{}, fmt.Errorf("the check did not start: %w", err)
	case r.interrupted, p.status != 0 && p.status != r.spec.AbsentExit:
		return idempotency.Result{}, fmt.Errorf("the check failed (%s)", p.how)
	case p.status == 0 && len(bytes.TrimSpace(p.stdout)) == 0 && p.flags&flagStdoutLost == 0:
		// So ends a script whose pipeline failed before its last command.
		return idempotency.Result{}, errors.New("the check failed: it exited with 0 but printed nothing, and it must print what it found")
	case p.status == 0:
		p.stderr, p.flags = nil, p.flags&^flagStderrCut // the caller has had it, and it is not the command's
		return p.encode(), nil
	case running:
		return idempotency.Result{}, errStillRunning
	}
	return idempotency.Result{}, idempotency.ErrDidNotHappen
}

// awaitOutputs waits until the caller has taken what was printed, or sends a signal.
func (r *runner) awaitOutputs() {
	for _, o := range r.outputs {
		select {
		case <-o.passed:
			r.noteUnsent(o.err)
		case <-r.signals:
			r.noteUnsent(errInterrupted)
			return
		}
	}
}

func (r *runner) replay(out idempotency.Outcome) int {
	saved := decode(out.Result)
	if out.Verdict == idempotency.VerdictReconciled {
		r.notef("not run: the check found that it has been done (record %s)", out.ID)
	} else {
		r.notef("not run again: replayed the result of %s (record %s)", out.DoneAt.UTC().Format(time.RFC3339), out.ID)
	}
	r.notef("a result is replayed until its --ttl (%v) has passed: to run sooner, give a field that differs, such as the date", r.spec.TTL)
	if saved.flags&flagStdoutLost != 0 {
		r.notef("its output was larger than %d MiB, and was not kept", maxStdoutBytes>>20)
	}
	if saved.flags&flagStderrCut != 0 {
		r.notef("only the last %d KiB of its standard error were kept", maxStderrBytes>>10)
	}
	o := &output{passed: make(chan struct{})}
	go func() {
		defer close(o.passed)
		_, o.err = r.caller.Stdout.Write(saved.stdout)
		_, _ = r.caller.Stderr.Write(saved.stderr) // there is nowhere else to tell of it
	}()
	r.outputs = []*output{o}
	r.awaitOutputs()
	return r.commandStatus(saved.status)
}

// startStatus tells a command that cannot start from one that may at another try.
func startStatus(err error) int {
	is := func(target error) bool { return errors.Is(err, target) }
	switch {
	case is(exec.ErrNotFound), is(os.ErrNotExist):
		return exitNotFound
	case is(os.ErrPermission), is(exec.ErrDot), is(syscall.ENOEXEC), is(syscall.EISDIR), is(syscall.ENOTDIR):
		return exitNotExecutable
	}
	return ExitTryAgain
}

// commandStatus keeps a command from speaking for the guard.
func (r *runner) commandStatus(status int) int {
	if !slices.Contains([]int{ExitUsage, ExitMismatch, ExitUnknown, ExitTryAgain}, status) {
		return status
	}
	r.notef("the command exited with %d, which is one of idem's own statuses, so it is returned as 1", status)
	return 1
}

// refuse explains why this call ran nothing. The guard's own words are about requests.
func (r *runner) refuse(err error) int {
	refusal, ok := errors.AsType[*idempotency.Error](err)
	switch {
	case !ok:
		r.notef("nothing ran: %v", err)
	case errors.Is(err, errStillRunning):
		r.notef("not run, as %v: try again (record %s)", errStillRunning, refusal.ID)
	case refusal.Is(idempotency.ErrInProgress):
		r.notef("not run, as an earlier attempt is still running or may still take effect: try again in %v (record %s)",
			refusal.RetryAfter.Round(time.Second), refusal.ID)
	case refusal.Is(idempotency.ErrRequestMismatch), refusal.Is(idempotency.ErrCallerMismatch):
		r.notef("not run, as this key was first used with other fields: another action needs a key of its own (record %s)", refusal.ID)
		return ExitMismatch
	case refusal.Is(idempotency.ErrRecordUnreadable):
		r.notef("not run, as it may have run before: its record is damaged, of a newer version, or sealed; if sealed, %s", backend.GiveKeys)
		return ExitUnknown
	case refusal.Is(idempotency.ErrOutcomeUnknown), refusal.Is(idempotency.ErrResponseNotKept):
		r.notef("not run, as the outcome of an earlier attempt is unknown: it may have had its effect")
		if info, err := r.guard.Lookup(r.ctx, refusal.ID); err == nil && info.Failure != nil && len(info.Failure.Body) > 0 {
			r.notef("that attempt ended with %s", info.Failure.Body)
		}
		if refusal.Err != nil {
			r.notef("%v", refusal.Err)
		}
		return ExitUnknown
	default:
		r.notef("nothing ran (%s), so try again", refusal.Code)
		if refusal.Err != nil {
			r.notef("%v", refusal.Err)
		}
	}
	return ExitTryAgain
}

func (r *runner) noteUnsent(err error) {
	if err != nil {
		r.notef("some output could not be passed on: %v", err)
	}
}

func (r *runner) notef(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}
