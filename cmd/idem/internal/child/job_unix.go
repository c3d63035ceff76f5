//go:build unix

package child

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
)

// keeperScript reads whom to kill, and does so if its input ends without a second
// line. No handler of our own could act on a SIGKILL.
const keeperScript = `read target && { read released || kill -s KILL -- "$target"; }`

type tether struct {
	target int // of signals: the process, or if negative its group
	keeper *exec.Cmd
	line   io.WriteCloser // the keeper's input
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
		return err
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
	return nil
}

func (j *Job) forward(sig os.Signal) {
	switch {
	case j.target < 0:
		_ = syscall.Kill(j.target, sig.(syscall.Signal))
	case sig != syscall.SIGINT && sig != syscall.SIGQUIT: // the terminal has sent it these itself
		_ = j.cmd.Process.Signal(sig)
	}
}

// Kill ends the program, and what is left of its group if it has one.
func (j *Job) Kill() { j.forward(syscall.SIGKILL) }

// Release lets whatever the program has left running outlive this process.
func (j *Job) Release() {
	fmt.Fprintln(j.line)
	j.dismissKeeper()
}

func (j *Job) dismissKeeper() {
	j.line.Close()
	_ = j.keeper.Wait() // it has nothing to report
}
