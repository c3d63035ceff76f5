package child

import (
	"os"
	"os/exec"
	"syscall"
)

type tether struct{}

// Shell returns the command that runs a line of the system's shell.
func Shell(line string) *exec.Cmd {
	cmd := exec.Command("cmd.exe")
	cmd.SysProcAttr = &syscall.SysProcAttr{CmdLine: `cmd.exe /d /s /c "` + line + `"`} // it has its own rules for quotes
	return cmd
}

func (j *Job) start() error { return j.cmd.Start() }

func (j *Job) forward(sig os.Signal) {
	if sig != os.Interrupt { // the console has sent it that itself
		j.Kill()
	}
}

// Kill ends the program.
func (j *Job) Kill() { kill(j.cmd.Process) }

// Release does nothing here, where a program outlives this process anyway.
func (j *Job) Release() {}

// DieOfInterrupt does nothing here, where the console tells the shell of Ctrl-C itself.
func DieOfInterrupt() {}
