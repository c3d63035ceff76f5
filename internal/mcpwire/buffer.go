package mcpwire

import (
	"bytes"
	"encoding/json"
	"io"
	"regexp"
)

// edgeBytes is how much of each end of a message is searched for its id.
const edgeBytes = 512

// A Buffer gathers one message. Past its limit it keeps only the two ends, which
// are enough to tell whom to send the error to.
type Buffer struct {
	Limit int64
	Data  []byte // the start of it, if over
	tail  []byte
	Over  bool
}

func (b *Buffer) Write(p []byte) (int, error) {
	if !b.Over && int64(len(b.Data)+len(p)) <= b.Limit {
		b.Data = append(b.Data, p...)
		return len(p), nil
	}
	if !b.Over {
		b.Over, b.tail = true, bytes.Clone(lastEdge(b.Data))
		b.Data = append(bytes.Clone(firstEdge(b.Data)), firstEdge(p)...)
	}
	b.tail = lastEdge(append(b.tail, lastEdge(p)...))
	return len(p), nil
}

func (b *Buffer) reset() { *b = Buffer{Limit: b.Limit} }

// ID returns the JSON of the message's id, if its ends show it.
func (b *Buffer) ID() string {
	if b.Over {
		return SniffID(b.Data, b.tail)
	}
	return SniffID(b.Data, b.Data)
}

func firstEdge(p []byte) []byte { return p[:min(len(p), edgeBytes)] }
func lastEdge(p []byte) []byte  { return p[max(len(p)-edgeBytes, 0):] }

const (
	idMember     = `"id"\s*:\s*(-?(?:0|[1-9]\d*)|"[ !#-\[\]-~]*")\s*`
	simpleMember = `"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*`
)

// SDKs put the id first or last, apart from the version and the method.
var (
	idAtStart = regexp.MustCompile(`^\s*\{\s*(?:` + simpleMember + `,\s*)*` + idMember + `,`)
	idAtEnd   = regexp.MustCompile(`,\s*` + idMember + `(?:,\s*` + simpleMember + `)*\}\s*$`)
	isCall    = regexp.MustCompile(`^\s*\{\s*(?:(?:` + simpleMember + `|` + idMember + `),\s*)*"(?:method|params)"`)
)

// SniffID returns the JSON of the id that a message's two ends show, or "". It serves
// where the message cannot be parsed, but its sender still waits for an answer.
func SniffID(head, tail []byte) string {
	if m := idAtStart.FindSubmatch(firstEdge(head)); m != nil {
		return string(m[1])
	}
	if m := idAtEnd.FindSubmatch(lastEdge(tail)); m != nil {
		return string(m[1])
	}
	return ""
}

// LooksLikeRequest tells a request from a response by its start alone.
func (b *Buffer) LooksLikeRequest() bool { return isCall.Match(firstEdge(b.Data)) }

// A LineWriter cuts what is written to it into the messages of the stdio transport.
type LineWriter struct {
	line   Buffer
	handle func(*Buffer)
}

// NewLineWriter returns a writer that calls handle with every line that is not blank.
func NewLineWriter(limit int64, handle func(*Buffer)) *LineWriter {
	return &LineWriter{Buffer{Limit: limit}, handle}
}

func (w *LineWriter) Write(p []byte) (int, error) {
	for part := range bytes.Lines(p) {
		part, ended := bytes.CutSuffix(part, []byte("\n"))
		if _, _ = w.line.Write(part); ended {
			w.endLine()
		}
	}
	return len(p), nil
}

func (w *LineWriter) endLine() {
	if len(bytes.TrimSpace(w.line.Data)) > 0 {
		w.handle(&w.line)
	}
	w.line.reset()
}

// EachLine calls handle with every line that is not blank, until r ends. The last needs no line break.
func EachLine(r io.Reader, limit int64, handle func(*Buffer)) error {
	w := NewLineWriter(limit, handle)
	_, err := io.Copy(w, r)
	w.endLine()
	return err
}

// IsWhole reports whether the message ends as an object does. One that its sender's
// death has cut off says nothing of how the call went.
func (b *Buffer) IsWhole() bool {
	if b.Over {
		return bytes.HasSuffix(bytes.TrimSpace(b.tail), []byte("}"))
	}
	return json.Valid(b.Data)
}
