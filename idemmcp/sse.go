package idemmcp

import (
	"bytes"
	"strconv"
	"time"
)

// An sseParser reads server-sent events from whatever pieces are written to it.
type sseParser struct {
	onMessage func(*bounded)
	onComment func()

	lastID string        // of the last whole event, from which a stream can be resumed
	retry  time.Duration // how long the server wants us to wait before that

	line, data bounded
	id, name   string
	afterCR    bool
}

func newSSEParser(limit int64) *sseParser {
	return &sseParser{line: bounded{limit: limit + int64(len("data: "))}, data: bounded{limit: limit}}
}

// restart drops the part of an event that a broken stream has left.
func (p *sseParser) restart() {
	p.line.reset()
	p.data.reset()
	p.id, p.name, p.afterCR = "", "", false
}

func (p *sseParser) Write(b []byte) (int, error) {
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

func (p *sseParser) endLine() {
	defer p.line.reset()
	if len(p.line.data) == 0 {
		p.endEvent()
		return
	}
	field, value, _ := bytes.Cut(bytes.TrimPrefix(p.line.data, []byte("\uFEFF")), []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(field) {
	case "":
		p.onComment()
	case "data":
		if len(p.data.data) > 0 {
			_, _ = p.data.Write([]byte("\n"))
		}
		_, _ = p.data.Write(value)
		if p.line.over {
			p.data.over, p.data.tail = true, p.line.tail
		}
	case "id":
		p.id = string(value)
	case "event":
		p.name = string(value)
	case "retry":
		if ms, err := strconv.ParseUint(string(value), 10, 31); err == nil {
			p.retry = time.Duration(ms) * time.Millisecond
		}
	}
}

func (p *sseParser) endEvent() {
	if p.id != "" {
		p.lastID = p.id
	}
	if len(p.data.data) > 0 && (p.name == "" || p.name == "message") {
		p.onMessage(&p.data)
	}
	p.data.reset()
	p.id, p.name = "", ""
}
