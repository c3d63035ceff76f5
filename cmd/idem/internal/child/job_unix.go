//go:build unix

package child

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// keeperScript reads whom to kill, and does so if its input ends without a second
// line. No handler of our own could act on a SIGKILL.
const keeperScript = `read target && { read released || kill -s KILL -- "$target"; }`

type tether struct {
	target int // of signals: the process, or if negative its group
	keeper *exec.Cmd
	line   io.WriteCloser // the keeper's input

	witness *witness // if the program is in our group
}

// Shell returns the command that runs a line of the system's shell.
func Shell(line string) *exec.Cmd { return exec.Command("/bin/sh", "-c", line) }

func (j *Job) start() (err error) {
	j.keeper = Shell(keeperScript)
	j.keeper.Env = []string{}
	isolate(j.keeper) // to outlast a signal to our group
	if j.line, err = j.keeper.StdinPipe(); err != nil {
		return err
	}
	if err := j.keeper.Start(); err != nil {
		return errors.New("start a shell to watch it: " + err.Error()) // not wrapped, as the program is not what is missing
	}
	// Outside the terminal's group, a program that asks for a password would be stopped.
	sign := 1
	if tty, err := os.Open("/dev/tty"); err == nil {
		tty.Close()
	} else {
		isolate(j.cmd)
		sign = -1
	}
	if err := j.cmd.Start(); err != nil {
		j.dismissKeeper()
		return err
	}
	j.target = sign * j.cmd.Process.Pid
	fmt.Fprintln(j.line, j.target)
	if j.target > 0 {
		j.witness = startWitness()
	}
	return nil
}

func (j *Job) forward(sig os.Signal) {
	switch {
	case j.target < 0:
		_ = syscall.Kill(j.target, sig.(syscall.Signal))
	case (sig == syscall.SIGINT || sig == syscall.SIGQUIT) && j.groupWasSignalled():
		// The program has it already, and many take a second one for an order not to clean up.
	default:
		_ = j.cmd.Process.Signal(sig)
	}
}

// groupWasSignalled reports whether our group got SIGINT or SIGQUIT since the last call.
func (j *Job) groupWasSignalled() bool {
	last := j.witness
	j.witness = startWitness()
	return last.dismiss()
}

// Kill ends the program, and what is left of its group if it has one.
func (j *Job) Kill() { j.forward(syscall.SIGKILL) }

// Release lets whatever the program has left running outlive this process.
func (j *Job) Release() {
	j.witness.dismiss()
	fmt.Fprintln(j.line)
	j.dismissKeeper()
}

func (j *Job) dismissKeeper() {
	j.line.Close()
	_ = j.keeper.Wait() // it has nothing to report
}

// DieOfInterrupt ends this process by SIGINT. A shell stops its loop only for a program
// that ended so, and not for any status. It returns if this process began with SIGINT ignored.
func DieOfInterrupt() {
	signal.Reset(syscall.SIGINT)
	_ = syscall.Kill(os.Getpid(), syscall.SIGINT)
	time.Sleep(time.Second) // another thread may be the one to get it
}
