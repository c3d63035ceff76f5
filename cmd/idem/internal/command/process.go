package command

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/child"
	"github.com/idempotency/idempotency/internal/settings"
)

const (
	maxStdoutBytes = settings.MaxResponseBytes
	maxStderrBytes = 64 << 10

	// linger is how long the outputs may stay open after the program has ended.
	linger = 2 * time.Second
)

var errInterrupted = errors.New("idem was interrupted")

// A process is a run of the command or the check that has ended.
type process struct {
	result
	how    string // such as "exit status 3"
	killed bool   // its status says nothing of what it did
}

// meansKilled reports whether a status is how Go, timeout(1), a shell or Windows tells
// of a program that was cut short.
func meansKilled(status int) bool {
	return status == 124 || 129 <= status && status <= 192 || uint32(status) >= 0xC0000000
}

// execute runs cmd to its end, or that of ctx. After an error it has not run.
func (r *runner) execute(ctx context.Context, cmd *exec.Cmd, liveStdout io.Writer) (p process, err error) {
	if r.interrupted || r.ctx.Err() != nil || len(r.signals) > 0 {
		return p, errInterrupted
	}
	exited := make(chan struct{})
	stdout, err := newOutput(liveStdout, maxStdoutBytes, exited)
	if err != nil {
		return p, err
	}
	defer stdout.pipe.Close()
	stderr, err := newOutput(r.caller.Stderr, maxStderrBytes, exited)
	if err != nil {
		return p, errors.Join(err, stdout.sink.Close())
	}
	defer stderr.pipe.Close()

	key, _ := idempotency.DownstreamKey(ctx, "")
	cmd.Env, cmd.Stdout, cmd.Stderr = r.spec.environ(r.caller.Env, key), stdout.sink, stderr.sink
	job, err := child.StartJob(cmd)
	stdout.sink.Close()
	stderr.sink.Close()
	if err != nil {
		return p, err
	}
	defer job.Release()
	r.outputs = append(r.outputs, stdout, stderr)
	offspring := r.wait(ctx, job, cmd.Process)
	defer offspring.release()
	close(exited)

	p.status, p.how = cmd.ProcessState.ExitCode(), cmd.ProcessState.String()
	// A program that catches a signal may exit with any status, 0 too, in the middle of its work.
	p.killed = meansKilled(p.status) || r.interrupted
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		p.how += ", at --timeout"
	} else if r.interrupted {
		p.how += ", after a signal to idem"
	}

	lingering, cancel := context.WithTimeout(context.Background(), linger)
	defer cancel()
	stdoutEnded, stderrEnded := stdout.finish(lingering.Done()), stderr.finish(lingering.Done())
	if p.killed {
		offspring.kill()
		job.Kill()
	} else if !stdoutEnded || !stderrEnded {
		r.notef("a process was left running, and what it prints from now on is lost")
	}
	if p.stdout, p.stderr = stdout.tail, stderr.tail; stdout.cut {
		p.stdout, p.flags = nil, flagStdoutLost // a part of it could pass for the whole
	}
	if stderr.cut {
		p.flags |= flagStderrCut
	}
	return p, nil
}

// wait waits for a job. Before it tells the job to stop, it notes the job's
// descendants, which can no longer be found once their parents have ended.
func (r *runner) wait(ctx context.Context, job *child.Job, root *os.Process) family {
	overdue, expire := context.WithCancel(context.Background())
	defer expire()
	signals, ended := make(chan os.Signal), make(chan struct{})
	go func() {
		job.Wait(overdue, signals)
		close(ended)
	}()
	offspring := family{}
	for due := ctx.Done(); ; r.interrupted = true {
		select {
		case <-ended:
			r.interrupted = r.interrupted || len(r.signals) > 0
			return offspring
		case <-due:
			offspring.addBelow(root)
			due = nil
			expire()
		case sig := <-r.signals:
			offspring.addBelow(root)
			select {
			case signals <- sig:
			case <-ended:
			}
		}
	}
}
