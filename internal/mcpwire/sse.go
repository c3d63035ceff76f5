package mcpwire

import (
	"bytes"
	"strconv"
	"time"
)

// An SSEParser reads server-sent events from whatever pieces are written to it.
type SSEParser struct {
	OnMessage func(*Buffer)
	OnComment func()

	LastID string        // of the last whole event, from which a stream can be resumed
	Retry  time.Duration // how long the server wants us to wait before that

	line, data Buffer
	id, name   string
	afterCR    bool
}

// NewSSEParser returns a parser of messages of up to limit bytes. Set both of its hooks.
func NewSSEParser(limit int64) *SSEParser {
	return &SSEParser{line: Buffer{Limit: limit + int64(len("data: "))}, data: Buffer{Limit: limit}}
}

// Restart drops the part of an event that a broken stream has left.
func (p *SSEParser) Restart() {
	p.line.reset()
	p.data.reset()
	p.id, p.name, p.afterCR = "", "", false
}

func (p *SSEParser) Write(b []byte) (int, error) {
	for rest := b; len(rest) > 0; {
		if p.afterCR && rest[0] == '\n' {
			rest = rest[1:]
		}
		p.afterCR = false
		end := bytes.IndexAny(rest, "\r\n")
		if end < 0 {
			_, _ = p.line.Write(rest)
			break
		}
		_, _ = p.line.Write(rest[:end])
		p.endLine()
		p.afterCR, rest = rest[end] == '\r', rest[end+1:]
	}
	return len(b), nil
}

func (p *SSEParser) endLine() {
	defer p.line.reset()
	if len(p.line.Data) == 0 {
		p.endEvent()
		return
	}
	field, value, _ := bytes.Cut(bytes.TrimPrefix(p.line.Data, []byte("\uFEFF")), []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(field) {
	case "":
		p.OnComment()
	case "data":
		if len(p.data.Data) > 0 {
			_, _ = p.data.Write([]byte("\n"))
		}
		_, _ = p.data.Write(value)
		if p.line.Over {
			p.data.Over, p.data.tail = true, p.line.tail
		}
	case "id":
		p.id = string(value)
	case "event":
		p.name = string(value)
	case "retry":
		if ms, err := strconv.ParseUint(string(value), 10, 31); err == nil {
			p.Retry = time.Duration(ms) * time.Millisecond
		}
	}
}

func (p *SSEParser) endEvent() {
	if p.id != "" {
		p.LastID = p.id
	}
	if len(p.data.Data) > 0 && (p.name == "" || p.name == "message") {
		p.OnMessage(&p.data)
	}
	p.data.reset()
	p.id, p.name = "", ""
}
