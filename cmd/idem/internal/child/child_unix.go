//go:build unix

package child

import (
	"os"
	"os/exec"
	"syscall"
)

// A group of its own also lets a signal reach the server behind a launcher such as npx.
func isolate(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} }

func terminate(p *os.Process) { _ = syscall.Kill(-p.Pid, syscall.SIGTERM) }
func kill(p *os.Process)      { _ = syscall.Kill(-p.Pid, syscall.SIGKILL) }
