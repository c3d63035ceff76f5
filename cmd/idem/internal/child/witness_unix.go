//go:build unix

package child

import (
	"io"
	"os/exec"
)

// witnessScript succeeds at the end of its input, unless one of a terminal's signals came first.
const witnessScript = `trap 'exit 1' INT QUIT; read line; exit 0`

// A witness is an idle process in our group. It tells a signal to the whole group, such as
// Ctrl-C, from one to this process alone, as Go does not say who sent a signal.
type witness struct {
	cmd   *exec.Cmd
	input io.Closer
}

// startWitness returns nil if it cannot. A nil witness gets no signal.
func startWitness() *witness {
	cmd := Shell(witnessScript)
	cmd.Env = []string{}
	input, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return nil
	}
	return &witness{cmd, input}
}

// dismiss ends w, and reports whether it got a signal.
func (w *witness) dismiss() (signalled bool) {
	if w == nil {
		return false
	}
	w.input.Close()
	return w.cmd.Wait() != nil
}
