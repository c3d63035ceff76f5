// Package child runs other programs: servers that are spoken to on their standard
// input and output, and jobs.
package child

import (
	"io"
	"os"
	"os/exec"
	"sync"
	"time"
)

// grace is how long a program has to end after its input has, and again after it
// has been asked to.
const grace = 5 * time.Second

// A Process is a running program. Reads are of its output, and writes to its input.
type Process struct {
	io.Reader
	io.Writer

	cmd    *exec.Cmd
	input  io.Closer
	exited chan struct{}
	err    error
	stop   sync.Once
}

// Start starts cmd out of the reach of the terminal's signals, so that an
// interrupt does not cut its work short.
func Start(cmd *exec.Cmd) (*Process, error) {
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	// With this pipe, Wait returns once all output has been read, or soon after the
	// program ends even if a child of its own keeps the output open.
	output, sink := io.Pipe()
	cmd.Stdout, cmd.WaitDelay = sink, grace
	isolate(cmd)
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{Reader: output, Writer: input, cmd: cmd, input: input, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.exited)
		sink.Close()
	}()
	return p, nil
}

// Close ends the program's input. One that does not then end is asked to, and then killed.
func (p *Process) Close() error {
	p.stop.Do(func() {
		go func() {
			for _, end := range []func(*os.Process){terminate, kill} {
				select {
				case <-p.exited:
					return
				case <-time.After(grace):
					end(p.cmd.Process)
				}
			}
		}()
	})
	return p.input.Close()
}

// Wait returns how the program ended. Its output must be read meanwhile.
func (p *Process) Wait() error {
	<-p.exited
	return p.err
}
