package intent

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// This file finds the calls that a model may have reworded into each other. Values that surely tell
// actions apart, such as numbers, addresses and paths, make the group. Prose does not count. A lone word or
// a truth value may be either: "shipped" can become "it has shipped" or be left out, but "open" is not "closed".
// So those go in the note, and tell two calls apart only where both have one.

// A place is a hash of the way to a value. A list's first item has the place of the list, as a list of one is alike to its item.
type place uint64

func (p place) then(step string) place {
	const prime = 1099511628211 // as in FNV-1a
	for i := range len(step) {
		p = (p ^ place(step[i])) * prime
	}
	return (p ^ 0xff) * prime
}

// eachValue visits the values in v that are neither containers nor blank, in a fixed order. field is a value's
// place in a schema, where all the items of a list share one.
func eachValue(v jsontree.Value, removed *jsontree.Edits, at, field place, visit func(at, field place, v jsontree.Value)) {
	switch v.Kind() {
	case jsontree.Array:
		n, itemAt := 0, at
		for item := range v.Items() {
			eachValue(item, removed, itemAt, field, visit)
			n++
			itemAt = at.then("\xfe" + strconv.Itoa(n))
		}
	case jsontree.Object:
		v.Sorted(unicode.ToLower, func(name string, member jsontree.Value) {
			if name = strings.ToLower(name); !removed.Removed(member) {
				eachValue(member, removed, at.then(name), field.then(name), visit)
			}
		})
	case jsontree.String, jsontree.Number, jsontree.Bool:
		if !isBlank(v.Text()) {
			visit(at, field, v)
		}
	default:
	}
}

// Hints are what a tool's input schema says of its arguments. The zero value says nothing.
type Hints struct {
	choices, defaults map[place][][32]byte // digests of the values that a field's enum lists, and of its default
}

// maxHintSteps bounds the reading of a schema, which may refer to itself.
const maxHintSteps = 1000

// HintsOf reads a JSON Schema. follow returns what a $ref names, if it can.
func HintsOf(schema jsontree.Value, follow func(ref string) jsontree.Value) Hints {
	h, steps := Hints{map[place][][32]byte{}, map[place][][32]byte{}}, 0
	type part struct {
		schema jsontree.Value
		field  place
	}
	queue := []part{{schema, 0}}
	add := func(schema jsontree.Value, field place) {
		if schema.Kind() == jsontree.Object && steps < maxHintSteps {
			queue, steps = append(queue, part{schema, field}), steps+1
		}
	}
	note := func(in map[place][][32]byte, values jsontree.Value, field place) {
		eachValue(values, new(jsontree.Edits), field, field, func(_, field place, v jsontree.Value) {
			if steps++; steps < maxHintSteps {
				in[field] = append(in[field], alikeDigest(v.Text()))
			}
		})
	}
	for ; len(queue) > 0; queue = queue[1:] {
		field := queue[0].field
		for keyword, v := range queue[0].schema.Members() {
			switch keyword {
			case "enum", "const":
				note(h.choices, v, field)
			case "default":
				note(h.defaults, v, field)
			case "properties":
				for name, property := range v.Members() {
					add(property, field.then(strings.ToLower(name)))
				}
			case "items":
				add(v, field)
			case "anyOf", "oneOf", "allOf":
				for option := range v.Items() {
					add(option, field)
				}
			case "$ref":
				add(follow(v.Text()), field)
			}
		}
	}
	return h
}

func alikeDigest(text string) [32]byte {
	in := newInput()
	in.alikeText(text)
	return in.sum()
}

// A wording is the part of a likeness that [Prose] and [Words] add.
type wording struct {
	near  Nearness
	hints Hints
	group *input
	words []byte
}

// In a note, a word is a hash of its place, a hash of its text, and whether it is known to differ from the default.
const (
	wordHashBytes = 4
	wordBytes     = 2*wordHashBytes + 1
	maxWordsBytes = 48 * wordBytes
)

func (w *wording) add(at, field place, v jsontree.Value) {
	text := strings.TrimSpace(v.Text())
	defaults, prose := w.hints.defaults[field], isProse(text)
	word, isWord := asWord(text)
	switch {
	case isAmong(defaults, text): // as good as absent
	case !prose && (!isWord || w.near == Prose):
		w.group.b = binary.BigEndian.AppendUint64(w.group.b, uint64(at))
		if w.near == Words {
			text = strings.TrimRightFunc(text, endsSentence)
		}
		w.group.alikeText(text)
	case v.Kind() == jsontree.Bool || isAmong(w.hints.choices[field], text):
		w.noteWord(at, text, len(defaults) > 0)
	case !prose && !isSentence(text):
		w.noteWord(at, word, false)
	}
}

func isAmong(digests [][32]byte, text string) bool {
	return len(digests) > 0 && slices.Contains(digests, alikeDigest(text))
}

// noteWord leaves out what does not fit, which can cost a question and never a repeat.
func (w *wording) noteWord(at place, word string, notDefault bool) {
	if len(w.words) < maxWordsBytes {
		sum := alikeDigest(word)
		w.words = append(append(binary.BigEndian.AppendUint32(w.words, uint32(at>>32^at)), sum[:wordHashBytes]...), 0)
		if notDefault {
			w.words[len(w.words)-1] = 1
		}
	}
}

// contradicts reports whether a has a word where b has another, or has the default.
func contradicts(a, b []byte) bool {
	if len(a)%wordBytes+len(b)%wordBytes != 0 {
		return false
	}
	for word := range slices.Chunk(a, wordBytes) {
		var placed, same bool
		for other := range slices.Chunk(b, wordBytes) {
			placed = placed || bytes.HasPrefix(other, word[:wordHashBytes])
			same = same || bytes.HasPrefix(other, word[:2*wordHashBytes])
		}
		if placed && !same || !placed && word[wordBytes-1] == 1 && len(b) < maxWordsBytes {
			return true
		}
	}
	return false
}

// asWord returns a lone word without the punctuation around it. A digit, or a mark such as @ or / inside, makes text no word.
func asWord(text string) (string, bool) {
	isLetter := func(c rune) bool { return unicode.IsLetter(c) || unicode.IsMark(c) }
	word := strings.TrimFunc(text, func(c rune) bool { return !isLetter(c) && !unicode.IsNumber(c) })
	if word == "" {
		return text, strings.ContainsFunc(text, isPicture)
	}
	return word, !strings.ContainsFunc(word, func(c rune) bool { return !isLetter(c) && !strings.ContainsRune("-_'’", c) })
}

// isSentence reports whether a lone word is written as prose is, like "Shipped" or "thanks!", and not as a program's
// names are, like "open", "EUR" or "InProgress". In a script without capitals, any word is.
func isSentence(text string) bool {
	first, size := utf8.DecodeRuneInString(text)
	last, _ := utf8.DecodeLastRuneInString(text)
	rest := text[size:]
	return endsSentence(last) || strings.ContainsFunc(text, isPicture) ||
		unicode.IsLetter(first) && !unicode.IsLower(first) && rest != "" && !strings.ContainsFunc(rest, func(c rune) bool { return unicode.IsUpper(c) || c == '_' })
}

func endsSentence(c rune) bool { return unicode.Is(unicode.Sentence_Terminal, c) || c == '…' }

func isPicture(c rune) bool { return unicode.Is(unicode.So, c) }
