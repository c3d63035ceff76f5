package intent

import (
	"iter"
	"slices"
	"strings"
	"unicode"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// everyLabel among the labels stands for the short top-level values, within these
// limits. It is also the path of a field with that very name.
const (
	everyLabel = "*"

	maxShortLabels     = 32
	maxShortNameBytes  = 64
	maxShortValueBytes = 128
)

// A source is what fields are read from.
type source struct {
	find finder

	// scalars yields the name and the text of each top-level string, number and boolean.
	scalars iter.Seq2[string, string]
}

func jsonSource(doc jsontree.Value) source { return source{jsonFinder(doc), jsonScalars(doc)} }

func (q *request) source() source { return source{q.find, q.scalars} }

func labels(paths []string, from source) map[string]string {
	fields := map[string]string{}
	for _, path := range paths {
		if v, _ := from.find(path, true); v.present() {
			fields[path] = strings.Clone(v.text)
		}
	}
	if !slices.Contains(paths, everyLabel) {
		return fields
	}
	// Each is looked up as if it were named, so that an ambiguous one is left out.
	for _, name := range shortNames(from.scalars) {
		if v, _ := from.find(name, false); v.present() && len(v.text) <= maxShortValueBytes {
			fields[strings.Clone(name)] = strings.Clone(v.text)
		}
	}
	return fields
}

// shortNames takes the first names in byte order, so that a retry which orders
// its members otherwise has the same labels.
func shortNames(scalars iter.Seq2[string, string]) (names []string) {
	for name, text := range scalars {
		if len(name) > maxShortNameBytes || len(text) > maxShortValueBytes || isBlank(text) || strings.Contains(name, ".") || !isPath(name) {
			continue
		}
		if i, listed := slices.BinarySearch(names, name); !listed && i < maxShortLabels && !looksSecret(name) {
			names = slices.Insert(names[:min(len(names), maxShortLabels-1)], i, name)
		}
	}
	return names
}

func jsonScalars(doc jsontree.Value) iter.Seq2[string, string] {
	return func(yield func(name, text string) bool) {
		for name, v := range doc.Members() {
			if kind := v.Kind(); kind != jsontree.Null && kind != jsontree.Array && kind != jsontree.Object && !yield(name, v.Text()) {
				return
			}
		}
	}
}

func (q *request) scalars(yield func(name, text string) bool) {
	for name := range wildcards(q.Pattern) {
		if !yield(name, q.PathValue(name)) {
			return
		}
	}
	forms := [][]formField{q.queryFields}
	if q.content.unread == "" {
		forms = append(forms, q.content.form)
	}
	for _, form := range forms {
		for _, f := range form {
			if !yield(f.path, f.text) {
				return
			}
		}
	}
	jsonScalars(q.content.doc)(yield)
}

// Bodies carry more kinds of secret than headers do.
var (
	secretParts = []string{"2fa", "card", "cvc", "cvv", "mfa", "mnemonic", "private", "pwd", "recovery", "security", "seed", "verif"}
	secretWords = []string{"dsn", "pan", "pin", "pw", "ssn"} // too common inside other words
)

// looksSecret errs on the side of keeping a value out of the journal.
func looksSecret(name string) bool {
	lower := strings.ToLower(name)
	return lower == "code" || isCredential(lower) ||
		slices.ContainsFunc(secretParts, func(part string) bool { return strings.Contains(lower, part) }) ||
		slices.ContainsFunc(words(name), func(word string) bool { return slices.Contains(secretWords, word) })
}

// words splits newPin and NEW_PIN alike.
func words(name string) []string {
	var spaced strings.Builder
	var last rune
	for _, c := range name {
		if unicode.IsUpper(c) && unicode.IsLower(last) {
			spaced.WriteByte(' ')
		}
		spaced.WriteRune(unicode.ToLower(c))
		last = c
	}
	return strings.FieldsFunc(spaced.String(), func(c rune) bool { return !unicode.IsLetter(c) })
}
