package command

import (
	"bytes"
	"io"
	"os"
)

// maxLateBytes bounds what is read after the program has ended. It is more than a pipe holds.
const maxLateBytes = 4 << 20

// An output is one of a program's two. It is passed on as it comes, and its end is kept.
//
// While the program runs, a slow reader slows it down. Once it has ended, the rest is
// set aside, so that no reader stands between the effect and the saving of its result.
type output struct {
	pipe, sink *os.File // the program writes to sink
	limit      int

	read chan struct{} // closed when these two are final
	tail []byte
	cut  bool

	passed chan struct{} // closed when this one is
	err    error         // of passing it on
}

func newOutput(to io.Writer, limit int, exited <-chan struct{}) (*output, error) {
	pipe, sink, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o := &output{pipe: pipe, sink: sink, limit: limit, read: make(chan struct{}), passed: make(chan struct{})}
	chunks := make(chan []byte)
	go func() {
		defer close(o.passed)
		for chunk := range chunks {
			// The program must not be cut short because its caller has stopped listening.
			if o.err == nil && len(chunk) > 0 {
				_, o.err = to.Write(chunk)
			}
		}
	}()
	go func() {
		defer close(chunks)
		late := o.pump(chunks, exited)
		close(o.read)
		chunks <- late
	}()
	return o, nil
}

func (o *output) pump(chunks chan<- []byte, exited <-chan struct{}) (late []byte) {
	for buf := make([]byte, 64<<10); len(late) < maxLateBytes; {
		n, err := o.pipe.Read(buf)
		if err != nil {
			break
		}
		if o.tail = append(o.tail, buf[:n]...); len(o.tail) > 2*o.limit {
			o.trim()
		}
		if late == nil {
			select {
			case chunks <- bytes.Clone(buf[:n]):
				continue
			case <-exited:
			}
		}
		late = append(late, buf[:n]...)
	}
	o.trim()
	return late
}

func (o *output) trim() {
	if extra := len(o.tail) - o.limit; extra > 0 {
		o.tail, o.cut = append(o.tail[:0], o.tail[extra:]...), true
	}
}

// finish waits for the output's end, and reports whether that came before the deadline.
func (o *output) finish(deadline <-chan struct{}) (ended bool) {
	select {
	case <-o.read:
	case <-deadline:
	}
	select {
	case <-o.read:
		ended = true
	default:
	}
	o.pipe.Close()
	<-o.read
	return ended
}
