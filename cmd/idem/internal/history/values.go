package history

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// A value is a field's, with the forms by which a search finds it.
type value struct {
	forms     []string // sorted; a list has one for each item
	list, cut bool
}

var cutForm = intent.SearchForm(intent.CutItem)

func valueOf(text string) value {
	v := value{forms: intent.SearchForms(text), list: intent.IsList(text)}
	if i, found := slices.BinarySearch(v.forms, cutForm); found && v.list {
		v.forms, v.cut = slices.Delete(v.forms, i, i+1), true
	}
	return v
}

func (v value) has(form string) bool {
	_, found := slices.BinarySearch(v.forms, form)
	return found
}

func (v value) holds(other value) bool {
	return len(other.forms) > 0 && !slices.ContainsFunc(other.forms, func(form string) bool { return !v.has(form) })
}

func (v value) overlaps(other value) bool { return slices.ContainsFunc(other.forms, v.has) }

// A write is what an entry says of the action that it was an attempt at.
type write struct {
	operation, scope string
	fields           map[string]string
	values           map[string]value
	request          string // as [idempotency.Entry.Request]
}

func writeOf(e idempotency.Entry) *write {
	w := &write{operation: e.Operation, scope: e.Scope, fields: e.Fields, request: e.Request, values: make(map[string]value, len(e.Fields))}
	for name, text := range e.Fields {
		w.values[name] = valueOf(cmp.Or(e.Lists[name], text))
	}
	if s := e.Shadow; s != nil && s.Fingerprint != "" {
		w.request = s.HashKey + ":" + s.Fingerprint
	}
	return w
}

// key is the same for writes with the same operation, caller and fields, however they are spelled.
func (w *write) key() string {
	parts := []string{strings.ToLower(w.operation), w.scope}
	for _, name := range slices.Sorted(maps.Keys(w.values)) {
		forms := w.values[name].forms
		parts = append(append(parts, name, strconv.Itoa(len(forms))), forms...)
	}
	return joined(parts...)
}

// joined gives different lists different texts.
func joined(parts ...string) string {
	var text []byte
	for _, part := range parts {
		text = append(append(strconv.AppendInt(text, int64(len(part)), 10), ':'), part...)
	}
	return string(text)
}

// mayShareCaller allows for a write without a key, which need not say who its caller is.
func (w *write) mayShareCaller(other *write) bool {
	return w.scope == other.scope || w.scope == "" || other.scope == ""
}

// resemblance says why two writes may be one action, or returns Certain if nothing suggests so.
func (w *write) resemblance(other *write) Doubt {
	if !w.mayShareCaller(other) {
		return Certain
	}
	shared, differs := false, false
	for name, a := range w.values {
		for otherName, b := range other.values {
			overlap := a.overlaps(b)
			if overlap && (a.list || b.list) && (name != otherName || !slices.Equal(a.forms, b.forms)) {
				return InAList
			}
			shared = shared || overlap && namesAlike(name, otherName)
			differs = differs || !overlap && name == otherName
		}
	}
	if shared && !differs && strings.EqualFold(w.operation, other.operation) {
		return FewerFields
	}
	return Certain
}

// namesAlike takes invoices, Invoice_ID and lines.invoice for names of an invoice. That is a
// guess, which brings more runs into view and never makes one a repeat of another.
func namesAlike(a, b string) bool {
	if a == b {
		return true
	}
	letters := func(c rune) rune {
		if unicode.IsLetter(c) || unicode.IsDigit(c) {
			return unicode.ToLower(c)
		}
		return -1
	}
	a, b = strings.Map(letters, a), strings.Map(letters, b)
	return strings.Contains(a, b) || strings.Contains(b, a)
}

// respelled reports whether b has one of a's values in another spelling that gives an intent the
// same key, as 1e3 and 1000 do.
func respelled(a, b map[string]string) bool {
	for name, value := range a {
		if value != b[name] && keyText(value) == keyText(b[name]) {
			return true
		}
	}
	return false
}

// keyText is the same for two values that give an intent the same key.
func keyText(value string) string {
	if !json.Valid([]byte(value)) {
		return value
	}
	id, err := intent.Spec{Fields: []string{"v"}}.JSON([]byte(`{"v":`+value+`}`), nil)
	if err != nil {
		return value
	}
	return id.Key
}
