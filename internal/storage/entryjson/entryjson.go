// Package entryjson reads the usual form of a journal entry several times faster
// than encoding/json, to which its callers leave every other. Decoding is most of the
// time of a command that reads a whole journal, such as idem audit or idem report.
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
type Entry[ID ~[16]byte, Verdict ~string, Shadow AnyShadow] struct {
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
	By            string
	TTL           time.Duration
	Replaces      string
	Elsewhere     bool
	Resumes       string
	StepOf        ID
	Step          int
	Transactional bool
	KeyHash       ID
	BareScope     string
	Request       string
	Lists         map[string]string
	Shadow        *Shadow
}

// AnyShadow admits the root package's Shadow for as long as that has these very fields.
type AnyShadow interface {
	~struct {
		KeyFrom     string            `json:"key_from,omitempty"`
		Route       string            `json:"route,omitempty"`
		Fingerprint string            `json:"fingerprint,omitempty"`
		Caller      string            `json:"caller,omitempty"`
		Refusal     string            `json:"refusal,omitempty"`
		Effect      string            `json:"effect,omitempty"`
		Delivered   bool              `json:"delivered,omitzero"`
		Fields      map[string]string `json:"fields,omitempty"`
		Partial     bool              `json:"partial,omitzero"`
		HashKey     string            `json:"hash_key,omitempty"`
	}
}

// Decode reads an entry that is laid out as we write it and has no escape. start
// is all that comes before the time's text. It reports false for any other entry.
func Decode[ID ~[16]byte, Verdict ~string, Shadow AnyShadow](text []byte, start string) (e Entry[ID, Verdict, Shadow], ok bool) {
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
	e.Fields = p.fields()
	e.Verdict = Verdict(p.member(`,"verdict":"`))
	e.Status, e.Duration = int(p.number(`,"status":`, strconv.IntSize)), time.Duration(p.number(`,"duration_ns":`, 64))
	e.Instance, e.Reason, e.By = p.member(`,"instance":"`), p.member(`,"reason":"`), p.member(`,"by":"`)
	e.TTL = time.Duration(p.number(`,"ttl_ns":`, 64))
	e.Replaces, e.Elsewhere, e.Resumes = p.member(`,"replaces":"`), p.skip(`,"elsewhere":true`), p.member(`,"resumes":"`)
	e.StepOf, e.Step = p.id(`,"step_of":"`), int(p.number(`,"step":`, strconv.IntSize))
	e.Transactional = p.skip(`,"transactional":true`)
	e.KeyHash, e.BareScope, e.Request = p.id(`,"key_hash":"`), p.member(`,"bare_scope":"`), p.member(`,"request":"`)
	if p.skip(`,"shadow":{`) {
		e.Shadow = decodeShadow[Shadow](&p)
	}
	return e, p.rest == "}"
}

// decodeShadow reads what follows the opening brace.
func decodeShadow[Shadow AnyShadow](p *plainLine) *Shadow {
	if strings.HasPrefix(p.rest, `"`) {
		p.rest = "," + p.rest // any member may be the first
	} else {
		p.rest = ""
	}
	s := &Shadow{
		KeyFrom: p.member(`,"key_from":"`), Route: p.member(`,"route":"`),
		Fingerprint: p.member(`,"fingerprint":"`), Caller: p.member(`,"caller":"`),
		Refusal: p.member(`,"refusal":"`), Effect: p.member(`,"effect":"`), Delivered: p.skip(`,"delivered":true`),
		Fields: p.fields(), Partial: p.skip(`,"partial":true`), HashKey: p.member(`,"hash_key":"`),
	}
	p.expect("}")
	return s
}

// A plainLine is what is left of a line. A fault leaves nothing, so the line fails at its end.
type plainLine struct{ rest string }

func (p *plainLine) skip(prefix string) (ok bool) {
	p.rest, ok = strings.CutPrefix(p.rest, prefix)
	return ok
}

func (p *plainLine) expect(prefix string) {
	if !p.skip(prefix) {
		p.rest = ""
	}
}

func (p *plainLine) fields() map[string]string {
	if !p.skip(`,"fields":{"`) {
		return nil
	}
	fields := map[string]string{}
	for more := true; more; more = p.skip(`,"`) {
		name := p.text()
		p.expect(`:"`)
		fields[name] = p.text()
	}
	p.expect("}")
	return fields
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
