package notice

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

const (
	// maxTextBytes keeps a text within the 2,000 characters of Discord, which takes the fewest.
	maxTextBytes = 2000

	// maxQuotedBytes bounds each of a text's three quotations: the operation, the fields and the work.
	maxQuotedBytes = 500

	// maxListedBytes bounds a burst's list, as servers refuse a body of some size for good.
	maxListedBytes = 64 << 10
)

// A message keeps the record in one member, since chats give meanings to others, such as "fields".
type message struct {
	Text string `json:"text"`
	notice

	// Of a burst, whose first notice is also the one above:
	Count   int      `json:"count,omitempty"`
	Notices []notice `json:"notices,omitempty"`
}

type notice struct {
	Finding string `json:"finding"`
	Record  record `json:"record"`
}

// A record has none of a tool's arguments. Only those that labels name are for a chat, and they are in Fields.
type record struct {
	ID        idempotency.ID    `json:"id"`
	State     idempotency.State `json:"state"`
	Attempt   string            `json:"attempt,omitempty"`
	Time      time.Time         `json:"time,omitzero"`
	Operation string            `json:"operation,omitempty"`
	Fields    map[string]string `json:"fields,omitempty"`
	Key       string            `json:"key,omitempty"`
	Scope     string            `json:"scope,omitempty"`
	API       string            `json:"api,omitempty"`
}

const (
	happened     = "happened"
	didNotHappen = "did_not_happen"
	unknown      = "unknown"
	recordsLost  = string(idempotency.VerdictRecordsLost)
)

// findings are in the order in which they need a person.
var findings = []struct{ name, counted string }{
	{recordsLost, "lost by the store"}, {unknown, "unknown"}, {didNotHappen, "still owed"}, {happened, "found to have happened"},
}

func noticeOf(u idempotency.Unsettled, sealed bool) notice {
	n := notice{unknown, record{ID: u.ID, State: u.State, Attempt: u.Attempt, Time: u.Time, Operation: u.Operation, Fields: u.Fields}}
	if !sealed {
		n.Record.Key, n.Record.Scope, n.Record.API = u.Work.Key, scopeOf(u), u.Work.API
	}
	switch _, isLoss := history.LossOf(u.Front, u.Operation); {
	case isLoss:
		n.Finding = recordsLost
	case u.Finding == idempotency.EffectDone:
		n.Finding = happened
	case u.Finding == idempotency.EffectNone:
		n.Finding = didNotHappen
	}
	return n
}

// scopeOf returns the caller's part of a scope, unless that could be a credential. The guard
// keeps a credential out of an HTTP request's record, but not out of an MCP call's or a step's.
func scopeOf(u idempotency.Unsettled) string {
	scope, _, _ := strings.Cut(u.Work.Scope, "\n") // the proxy adds a route's host and its own name
	if u.Front == "mcp" || u.Step > 0 || scope == idempotency.SingleCaller(nil) {
		return ""
	}
	return scope
}

func describe(u idempotency.Unsettled, sealed bool) message {
	n := noticeOf(u, sealed)
	if loss, ok := history.LossOf(u.Front, u.Operation); ok {
		text := fmt.Sprintf("idem: %s Keys that a running instance or its journal remembers are safe. See `idem show %s`", history.Losses{loss}.Caveat(), u.ID)
		return message{Text: text, notice: n}
	}
	text := fmt.Sprintf("idem: %s.%s See `idem show %s`", news(u), n.Record.quoted(maxQuotedBytes), u.ID)
	if u.Step > 0 {
		text += fmt.Sprintf(", which is step %d of `%s`", u.Step, u.StepOf)
	}
	return message{Text: text, notice: n}
}

func news(u idempotency.Unsettled) string {
	switch {
	case u.Finding == idempotency.EffectDone && u.Step > 0:
		return "A step whose answer was lost did happen, but its call is finished only by a retry"
	case u.Finding == idempotency.EffectDone:
		return "A write whose answer was lost did happen, and there is nothing to do"
	case u.Finding == idempotency.EffectNone:
		return "The look-up finds no sign of a lost write, so it is still owed"
	case u.State == idempotency.StateInterrupted:
		return "A write was interrupted, and no retry has come to finish it"
	case history.IsMark(u.RecordInfo):
		return "The store lost the record of a write whose outcome is unknown, and its key is blocked until someone settles it"
	case u.State == idempotency.StateUnreadable:
		return "A record cannot be read, and its key is blocked"
	}
	return "A write's outcome is unknown, and its key is blocked until someone settles it"
}

// describeBurst counts the notices, and shows as many as fit of those that most need a person.
func describeBurst(burst []idempotency.Unsettled, sealed bool) message {
	byFinding := map[string][]notice{}
	for _, u := range burst {
		n := noticeOf(u, sealed)
		byFinding[n.Finding] = append(byFinding[n.Finding], n)
	}
	var (
		all    []notice
		counts []string
	)
	for _, f := range findings {
		if some := byFinding[f.name]; len(some) > 0 {
			all, counts = append(all, some...), append(counts, fmt.Sprint(len(some), " ", f.counted))
		}
	}
	head := fmt.Sprintf("idem: There is news of %d records: %s. `idem list` shows those that need someone.", len(all), strings.Join(counts, ", "))
	return message{Text: withLines(head, all), notice: all[0], Count: len(all), Notices: listed(all)}
}

// withLines adds a line to text for each of the first notices.
func withLines(text string, notices []notice) string {
	const maxLines, roomForTheRest = 10, 30
	for i, n := range notices {
		line := fmt.Sprintf("\n%s: `%s`%s", strings.ReplaceAll(n.Finding, "_", " "), n.Record.ID, n.Record.quoted(maxQuotedBytes/4))
		if i == maxLines || len(text)+len(line) > maxTextBytes-roomForTheRest {
			return fmt.Sprintf("%s\nand %d more", text, len(notices)-i)
		}
		text += line
	}
	return text
}

func listed(notices []notice) []notice {
	room := maxListedBytes
	for i, n := range notices {
		text, _ := json.Marshal(n) // if it fails, so does the post
		if room -= len(text) + 1; room < 0 {
			return notices[:i]
		}
	}
	return notices
}

// quoted returns the operation, the fields and the work, each cut to about limit bytes.
func (r *record) quoted(limit int) string {
	var fields, work []string
	for _, name := range slices.Sorted(maps.Keys(r.Fields)) {
		fields = append(fields, name+"="+r.Fields[name])
	}
	_, withoutScheme, _ := strings.Cut(r.API, "://")
	for _, part := range [][2]string{{"key", r.Key}, {"scope", r.Scope}, {"api", cmp.Or(withoutScheme, r.API)}} {
		if part[1] != "" {
			work = append(work, part[0]+"="+part[1])
		}
	}
	return quote(r.Operation, limit) + quote(strings.Join(fields, ", "), limit) + quote(strings.Join(work, ", "), limit)
}

// quote returns a space and callers' text as a code span. Chats differ in their markup
// and share no escape, so all that might mention, link or end the span is percent-encoded.
// That includes a dot, as Slack links a bare domain even in code, unless it is a decimal point.
func quote(s string, limit int) string {
	if s == "" {
		return ""
	}
	var b strings.Builder
	for i, r := range s {
		if b.Len() >= limit {
			b.WriteString("…")
			break
		}
		if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" ,-/=_", r) || r == '.' && isDecimalPoint(s[:i], s[i+1:]) {
			b.WriteRune(r)
			continue
		}
		for _, c := range []byte(string(r)) {
			fmt.Fprintf(&b, "%%%02X", c)
		}
	}
	return " `" + b.String() + "`"
}

// isDecimalPoint reports whether a dot stands between two runs of digits, of which the second ends its word.
func isDecimalPoint(before, after string) bool {
	const digits = "0123456789"
	rest := strings.TrimLeft(after, digits)
	return strings.TrimRight(before, digits) != before && rest != after && (rest == "" || rest[0] == ' ' || rest[0] == ',')
}
