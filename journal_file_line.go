package idempotency

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	journalVersion      = 1
	maxJournalLineBytes = 1 << 20 // with its newline

	journalLineMark  = `{"v":`
	journalLineStart = `{"v":1,"time":"`
)

// A journalLine is the stored form of an entry.
type journalLine struct {
	Version int `json:"v"`
	Entry
}

var errDamagedLine = errors.New("the line is damaged")

func encodeJournalLine(e Entry) ([]byte, error) {
	e.Time = e.Time.UTC()
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false) // so that grep finds "A&B"
	if err := enc.Encode(journalLine{journalVersion, e}); err != nil {
		return nil, err
	}
	if buf.Len() > maxJournalLineBytes {
		return nil, fmt.Errorf("the entry takes %d bytes, and the limit is %d", buf.Len(), maxJournalLineBytes)
	}
	return buf.Bytes(), nil
}

func decodeJournalLine(text []byte) (Entry, error) {
	if e, ok := decodePlainLine(text); ok {
		return e, nil
	}
	var line journalLine
	if err := json.Unmarshal(text, &line); err == nil && line.Version == journalVersion {
		return line.Entry, nil
	}
	// A later format need not decode as an Entry.
	var head struct {
		Version int `json:"v"`
	}
	if json.Unmarshal(text, &head) == nil && head.Version > journalVersion {
		return Entry{}, fmt.Errorf("its format is version %d, and this program reads version %d: upgrade it", head.Version, journalVersion)
	}
	return Entry{}, errDamagedLine
}

// decodePlainLine reads a line that is laid out as we write it and has no escape,
// several times faster than encoding/json. It reports false for any other.
func decodePlainLine(text []byte) (e Entry, ok bool) {
	for _, c := range text {
		if c < ' ' || c == '\\' {
			return e, false
		}
	}
	p := plainLine{rest: string(text)}
	if !utf8.Valid(text) || !p.skip(journalLineStart) || e.Time.UnmarshalText([]byte(p.text())) != nil {
		return e, false
	}
	if p.skip(`,"id":"`) && e.ID.UnmarshalText([]byte(p.text())) != nil {
		return e, false
	}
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

// cutJournalLine splits off an entry that was written straight after a torn
// line. The mark followed by a digit occurs nowhere inside an entry: quotes in
// strings are escaped, and a field named "v" has a string for its value.
func cutJournalLine(text []byte) (first, rest []byte) {
	for from := 1; from < len(text); {
		i := bytes.Index(text[from:], []byte(journalLineMark))
		if i < 0 {
			break
		}
		start := from + i
		if from = start + len(journalLineMark); from < len(text) && '0' <= text[from] && text[from] <= '9' {
			// A whole line of a later format may nest anything.
			if !bytes.HasPrefix(text, []byte(journalLineStart)) && json.Valid(text) {
				break
			}
			return text[:start], text[start:]
		}
	}
	return text, nil
}

// A lineFilter rules out lines for a query at a fraction of the cost of
// decoding them.
type lineFilter struct {
	Query
	id     []byte
	values [][]byte
}

func newLineFilter(q Query) *lineFilter {
	f := &lineFilter{Query: q}
	if !q.ID.IsZero() {
		f.id = []byte(q.ID.String())
	}
	for _, value := range q.Fields {
		f.values = append(f.values, []byte(value+`"`))
	}
	return f
}

// rulesOut reports whether text surely does not match. It leaves alone what is
// not laid out as a whole entry of ours, so that damage is still reported.
func (f *lineFilter) rulesOut(text []byte) bool {
	rest, ok := bytes.CutPrefix(text, []byte(journalLineStart))
	return ok && (f.lacksValue(rest) || f.outOfTime(rest)) &&
		bytes.HasSuffix(rest, []byte("}")) && bytes.Contains(rest, []byte(`verdict":"`))
}

func (f *lineFilter) lacksValue(text []byte) bool {
	if !bytes.Contains(text, f.id) {
		return true
	}
	for _, value := range f.values {
		if !bytes.Contains(text, value) {
			return bytes.IndexByte(text, '\\') < 0 // an escape could spell it
		}
	}
	return false
}

func (f *lineFilter) outOfTime(text []byte) bool {
	if f.Since.IsZero() && f.Until.IsZero() {
		return false
	}
	stamp, _, _ := bytes.Cut(text, []byte(`"`))
	var t time.Time
	return t.UnmarshalText(stamp) == nil && !Query{Since: f.Since, Until: f.Until}.Match(Entry{Time: t})
}
