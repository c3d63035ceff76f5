// Package entryjson reads the usual form of a journal entry several times faster
// than encoding/json, to which its callers leave every other.
package entryjson

import (
	"encoding/hex"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// An Entry converts to the root package's, which cannot be imported here. So a
// field that is added there does not compile until it is added here too.
type Entry[ID ~[16]byte, Verdict ~string] struct {
	Time          time.Time
	ID            ID
	Attempt       string
	Scope         string
	Front         string
	Operation     string
	Fields        map[string]string
	Verdict       Verdict
	Status        int
	Duration      time.Duration
	Instance      string
	Reason        string
	Replaces      string
	Resumes       string
	StepOf        ID
	Step          int
	Transactional bool
}

// Decode reads an entry that is laid out as we write it and has no escape. start
// is all that comes before the time's text. It reports false for any other entry.
func Decode[ID ~[16]byte, Verdict ~string](text []byte, start string) (e Entry[ID, Verdict], ok bool) {
	for _, c := range text {
		if c < ' ' || c == '\\' {
			return e, false
		}
	}
	p := plainLine{rest: string(text)}
	if !utf8.Valid(text) || !p.skip(start) || e.Time.UnmarshalText([]byte(p.text())) != nil {
		return e, false
	}
	e.ID = p.id(`,"id":"`)
	e.Attempt, e.Scope = p.member(`,"attempt":"`), p.member(`,"scope":"`)
	e.Front, e.Operation = p.member(`,"front":"`), p.member(`,"operation":"`)
	if p.skip(`,"fields":{"`) {
		e.Fields = map[string]string{}
		for more := true; more; more = p.skip(`,"`) {
			name := p.text()
			if !p.skip(`:"`) {
				return e, false
			}
			e.Fields[name] = p.text()
		}
		if !p.skip("}") {
			return e, false
		}
	}
	e.Verdict = Verdict(p.member(`,"verdict":"`))
	e.Status, e.Duration = int(p.number(`,"status":`, strconv.IntSize)), time.Duration(p.number(`,"duration_ns":`, 64))
	e.Instance, e.Reason = p.member(`,"instance":"`), p.member(`,"reason":"`)
	e.Replaces, e.Resumes = p.member(`,"replaces":"`), p.member(`,"resumes":"`)
	e.StepOf, e.Step = p.id(`,"step_of":"`), int(p.number(`,"step":`, strconv.IntSize))
	e.Transactional = p.skip(`,"transactional":true`)
	return e, p.rest == "}"
}

// A plainLine is what is left of a line. A fault leaves nothing, so the line fails at its end.
type plainLine struct{ rest string }

func (p *plainLine) skip(prefix string) (ok bool) {
	p.rest, ok = strings.CutPrefix(p.rest, prefix)
	return ok
}

// text reads up to a closing quote.
func (p *plainLine) text() (s string) {
	s, p.rest, _ = strings.Cut(p.rest, `"`)
	return s
}

func (p *plainLine) member(start string) string {
	if !p.skip(start) {
		return ""
	}
	return p.text()
}

func (p *plainLine) id(start string) (id [16]byte) {
	if p.skip(start) {
		if decoded, err := hex.AppendDecode(id[:0], []byte(p.text())); err != nil || len(decoded) != len(id) {
			p.rest = ""
		}
	}
	return id
}

func (p *plainLine) number(start string, bits int) int64 {
	if !p.skip(start) {
		return 0
	}
	end := 0
	for end < len(p.rest) && p.rest[end]-'0' <= 9 {
		end++
	}
	n, err := strconv.ParseInt(p.rest[:end], 10, bits)
	if err != nil || p.rest[0] == '0' {
		end = len(p.rest)
	}
	p.rest = p.rest[end:]
	return n
}
