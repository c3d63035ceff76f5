package idempotency

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/entryjson"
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
	if e, ok := entryjson.Decode[ID, Verdict](text, journalLineStart); ok {
		return Entry(e), nil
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
