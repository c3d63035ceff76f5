package rowfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	// maxWrapping is how deep inside objects the list of effects may be.
	maxWrapping = 16

	// maxKeyless is how many records may come before the first that has a key.
	maxKeyless = 1_000_000
)

// The paths of the members by which a page says that another follows.
var (
	moreMember = regexp.MustCompile(`(?i)\.(has[_-]?(more|next)([_-]?(pages?|results|items|records))?|more([_-]?(results|records))?|(is[_-]?)?truncated)$`)
	nextMember = regexp.MustCompile(`(?i)\.next([_-]?(page|cursor|token|link|ur[il]|href|offset|marker|records))*(\.(href|url|link|after|cursor|offset))?$`)
)

// A jsonReader reads JSON Lines, or pages: arrays of records, each perhaps inside
// objects. The list of effects is the one whose records have a key column.
type jsonReader struct {
	*reader
	text    *lineReader
	decoder *json.Decoder

	found   bool             // a record had a key
	path    string           // of that record's list
	keyless map[string][]int // until then, the lines of each list's records
	held    int              // how many lines those are
	lists   int              // how many arrays were met that may be the list

	more, next string // the members by which the current page says that another follows
	last       bool   // it says that none does, which outweighs a cursor that is kept for later
	follows    string // the member by which the latest page of effects said so

	seen    []bool   // for each column, whether any record has it
	example []string // the members of a record
}

func (r *reader) readJSON(text *lineReader, head []byte) error {
	j := &jsonReader{reader: r, text: text, decoder: json.NewDecoder(text), keyless: map[string][]int{}, seen: make([]bool, len(r.names))}
	j.decoder.UseNumber()
	next := j.page
	if j.isJSONLines(head) {
		next = func() error { return j.record("") }
	}
	values := 0
	for ; j.decoder.More(); values++ {
		if err := next(); err != nil {
			return err
		}
	}
	if _, err := j.decoder.Token(); !errors.Is(err, io.EOF) { // More hides a failed read
		return j.explain(err)
	}
	if j.follows != "" {
		return fmt.Errorf("its last page says by %.64q that more follows; append the other pages to the file, in order", j.follows[1:])
	}
	if missing := slices.Index(j.seen, false); missing >= 0 && (j.example != nil || j.lists == 0 || values > 1) {
		return noColumn(j.names[missing], j.example)
	}
	return nil
}

// isJSONLines reports whether the objects at the top are themselves the records. One
// alone that also wraps records is a report with an id of its own.
func (j *jsonReader) isJSONLines(head []byte) bool {
	lists := false
	decoder := json.NewDecoder(bytes.NewReader(head))
	for n := 0; ; n++ {
		v, err := decodeValue(decoder)
		switch {
		case err != nil:
			return n > 0 && !lists
		case v.Kind() != jsontree.Object:
			return false
		case j.hasKey(v):
			return n > 0 || decoder.More() || !hasList(v, j.hasKey)
		}
		lists = lists || hasList(v, nil)
	}
}

// hasList reports whether an object holds an array, and one with a wanted item unless that is nil.
func hasList(v jsontree.Value, wanted func(jsontree.Value) bool) bool {
	for _, m := range v.Members() {
		if m.Kind() == jsontree.Array && (wanted == nil || slices.ContainsFunc(slices.Collect(m.Items()), wanted)) || hasList(m, wanted) {
			return true
		}
	}
	return false
}

func decodeValue(decoder *json.Decoder) (jsontree.Value, error) {
	var raw json.RawMessage
	if err := decoder.Decode(&raw); err != nil {
		return jsontree.Value{}, err
	}
	return jsontree.Parse(bytes.ToValidUTF8(raw, []byte("\uFFFD")))
}

func (j *jsonReader) explain(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || err != nil && j.text.unended {
		return errorAt(j.text.line, "the JSON ends too soon; is the file cut off?")
	}
	if _, ok := errors.AsType[*json.SyntaxError](err); ok {
		return errorAt(j.text.line, "invalid JSON: %w", err)
	}
	return err
}

func (j *jsonReader) token() (json.Token, error) {
	j.text.startRow()
	token, err := j.decoder.Token()
	return token, j.explain(err)
}

func (j *jsonReader) page() error {
	before, line := j.lists, j.text.line
	j.more, j.next, j.last = "", "", false
	err := j.walk("", 0)
	if j.lists == before {
		j.summary.Doubt = fmt.Sprintf("the value on line %d is not a page of effects", line)
	} else if j.follows = j.more; j.more == "" && !j.last {
		j.follows = j.next
	}
	return err
}

// wrapperMember takes note of a plain value that stands around the lists.
func (j *jsonReader) wrapperMember(path string, value json.Token) {
	text := fmt.Sprint(value)
	switch {
	case value == nil:
	case moreMember.MatchString(path):
		if j.last = j.last || text == "false"; text == "true" {
			j.more = path
		}
	case nextMember.MatchString(path):
		if !slices.Contains([]string{"", "0", "-1", "false"}, text) {
			j.next = path
		}
	case slices.ContainsFunc(j.names[:j.keys], func(name string) bool { return sameName(path[strings.LastIndex(path, ".")+1:], name) }):
		j.skip(Skipped{Line: j.text.line, Text: text})
	}
}

// walk reads one value by its tokens, as a page may be of any size.
func (j *jsonReader) walk(path string, depth int) error {
	open, err := j.token()
	switch {
	case err != nil:
		return err
	case open != json.Delim('[') && open != json.Delim('{'):
		j.wrapperMember(path, open)
		return nil
	case depth > maxWrapping:
		return errorAt(j.text.line, "objects are nested more than %d deep around the records", maxWrapping)
	case open == json.Delim('[') && (!j.found || path == j.path):
		j.lists++
	}
	for err == nil && j.decoder.More() {
		var name json.Token
		if open == json.Delim('[') {
			err = j.record(path)
		} else if name, err = j.token(); err == nil {
			err = j.walk(fmt.Sprintf("%s.%.64s", path, name), depth+1)
		}
	}
	if err == nil {
		_, err = j.token()
	}
	return err
}

func (j *jsonReader) hasKey(v jsontree.Value) (found bool) {
	for _, name := range j.names[:j.keys] {
		visit(v, name, func(jsontree.Value) { found = true })
	}
	return found
}

// record reads the next item of the list at path.
func (j *jsonReader) record(path string) error {
	j.text.startRow()
	v, err := decodeValue(j.decoder)
	if err != nil {
		return j.explain(err)
	}
	line, inList := j.text.line-strings.Count(v.Raw(), "\n"), j.found && path == j.path
	switch {
	case v.Kind() != jsontree.Object && (inList || path == "" || j.hasKey(v)):
		return errorAt(line, "%.40s is not an object, as each effect must be", v.Raw())
	case inList:
	case !j.hasKey(v):
		j.skip(Skipped{Line: line, Text: v.Raw()})
		return j.hold(path, v, line)
	case j.found:
		return errorAt(line, "both %.64q and %.64q list records with the column; keep one, as with jq", j.path, path)
	default:
		j.found, j.path, j.example = true, path, memberPaths(v)
		for _, line := range j.keyless[path] {
			if err := j.give(Row{Line: line}); err != nil {
				return err
			}
		}
	}
	return j.giveRecord(v, line)
}

// hold remembers a record without a key, which is an effect if its list proves to be the one.
func (j *jsonReader) hold(path string, v jsontree.Value, line int) error {
	if j.found || v.Kind() != jsontree.Object {
		return nil
	}
	if j.example == nil {
		j.example = memberPaths(v)
	}
	if j.held++; j.held > maxKeyless {
		return noColumn(j.names[0], j.example)
	}
	j.keyless[path] = append(j.keyless[path], line)
	return nil
}

func (j *jsonReader) giveRecord(v jsontree.Value, line int) error {
	for i, name := range j.names {
		var problem string
		value, found := "", false
		visit(v, name, func(m jsontree.Value) {
			text := Trim(m.Text())
			switch {
			case m.Kind() == jsontree.Object:
				problem = fmt.Sprintf("%q is an object; name one of its members, as in %s.id", name, name)
			case m.Kind() == jsontree.Null:
				text = ""
			}
			if found && text != value {
				problem = fmt.Sprintf("%q has two values, %.64q and %.64q", name, value, text)
			}
			value, found = text, true
		})
		if problem != "" {
			return errorAt(line, "%s", problem)
		}
		j.values[i], j.seen[i] = value, j.seen[i] || found
	}
	return j.give(Row{Line: line})
}

// visit calls each with all that a dotted path leads to. A name may hold dots
// itself, and a path goes through arrays.
func visit(v jsontree.Value, path string, each func(jsontree.Value)) {
	switch {
	case v.Kind() == jsontree.Array:
		for item := range v.Items() {
			visit(item, path, each)
		}
		return
	case path == "":
		each(v)
		return
	}
	for name, m := range v.Members() {
		name = norm.NFC.String(name)
		for end := range len(path) + 1 {
			if (end == len(path) || path[end] == '.') && sameName(name, path[:end]) {
				visit(m, strings.TrimPrefix(path[end:], "."), each)
			}
		}
	}
}

func memberPaths(v jsontree.Value) []string {
	paths := []string{}
	for name, m := range v.Members() {
		if m.Kind() != jsontree.Object {
			paths = append(paths, name)
		}
		for inner := range m.Members() {
			if len(paths) <= maxListedNames {
				paths = append(paths, name+"."+inner)
			}
		}
	}
	return paths
}
