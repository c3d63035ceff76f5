package child

import (
	"context"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// A Job is a program that runs to its end on this process's behalf. On Unix it is
// killed if this process dies before it calls Release.
type Job struct {
	cmd *exec.Cmd
	tether
}

// CatchSignals catches the signals that ask a program to end, for [Job.Wait] to pass on.
func CatchSignals() (caught <-chan os.Signal, stop func()) {
	signals := make(chan os.Signal, 4)
	for _, sig := range []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(sig) { // as SIGHUP is under nohup
			signal.Notify(signals, sig)
		}
	}
	return signals, func() { signal.Stop(signals) }
}

// StartJob starts cmd, whose outputs must be files. After an error it has not run.
func StartJob(cmd *exec.Cmd) (*Job, error) {
	j := &Job{cmd: cmd}
	return j, j.start()
}

// Wait passes signals on until the program has ended, and reports whether there were
// any. When ctx ends the program is asked to end too, and then killed.
func (j *Job) Wait(ctx context.Context, signals <-chan os.Signal) (signalled bool) {
	exited := make(chan struct{})
	go func() {
		_ = j.cmd.Wait() // its ProcessState says how it ended
		close(exited)
	}()
	var overdue <-chan time.Time
	for due := ctx.Done(); ; {
		select {
		case <-exited:
			return signalled || len(signals) > 0
		case sig := <-signals:
			signalled = true
			j.forward(sig)
		case <-due:
			signalled, due, overdue = true, nil, time.After(grace)
			j.forward(syscall.SIGTERM)
		case <-overdue:
			j.Kill()
		}
	}
}
