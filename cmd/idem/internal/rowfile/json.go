package rowfile

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/idempotency/idempotency/internal/effect/envelope"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	// maxWrapping is how deep inside objects the list of effects may be.
	maxWrapping = 16

	// maxKeyless is how many records may come before the first that has a key.
	maxKeyless = 1_000_000
)

// A jsonReader reads a run of JSON values. Each is a record, an array of them,
// or an object wrapped around such an array.
type jsonReader struct {
	*reader

	top      list
	listPath string // of the wrapped array
	lists    int    // how many wrapped arrays have proved to be it
	records  int
	extent   envelope.Extent

	seen    []bool   // for each column, whether any record has it
	example []string // the members of a record
	outer   []string // the members of an object in which no list of effects was found
}

// A list holds back its records until one has a key, and so shows it to be the
// list of effects.
type list struct {
	path    string
	proven  bool
	waiting []int // their lines
}

func (j *jsonReader) read() error {
	for {
		c, err := j.next()
		switch {
		case err != nil:
		case c == 0:
			return j.finish()
		case c == '[':
			err = j.array(&j.top)
		case c == '{':
			err = j.object()
		default:
			err = j.skipRemark()
		}
		if err != nil {
			return err
		}
	}
}

func (j *jsonReader) finish() error {
	missing := slices.Index(j.seen, false)
	j.summary.Partial = j.partial()
	switch {
	case j.extent.MoreLine() > 0:
		return errorAt(j.extent.MoreLine(), "the export says that it has more pages; append them to the file")
	case missing >= 0 && j.example != nil:
		return noColumn(j.names[missing], j.example)
	case missing >= 0 && len(j.top.waiting) > 1:
		return noColumn(j.names[missing], j.outer)
	case missing >= 0 && len(j.top.waiting) == 1:
		j.notef("the export was read as an empty list inside an object with %.40q", j.outer)
	}
	return nil
}

// object reads an object at the top, which is a record or a wrapper.
func (j *jsonReader) object() error {
	line := j.line
	v, text, err := j.peekValue()
	switch {
	case errors.Is(err, errTooLarge) && !j.top.proven:
		lists := j.lists
		if err := j.wrapper("", 0); err != nil || j.lists > lists || j.example != nil {
			return err
		}
		return errorAt(line, "the record is longer than %d bytes", MaxRowBytes)
	case err != nil:
		return j.explain(err)
	case j.top.proven:
		j.skip(text)
		return j.record(&j.top, v, line)
	}

	own, inner := j.hasKey(v), j.wraps(v, 0)
	if own && inner {
		// One object alone is a report with an id of its own; several are records.
		rest, err := j.peek(len(text) + MaxRowBytes)
		if err != nil {
			return err
		}
		text = rest[:len(text)]
		if inner = j.lists > 0 || len(bytes.TrimFunc(rest[len(text):], isPadding)) == 0; inner && j.lists == 0 {
			j.notef("the outer object has the column too; the records of the list inside it were taken for the effects")
		}
	}
	if inner || !own && hasList(v, 0) {
		if err := j.wrapper("", 0); err != nil || j.lists > 0 {
			return err
		}
		j.outer = memberPaths(v)
		return j.hold(&j.top, line) // a record after all, if others follow
	}
	j.skip(text)
	return j.record(&j.top, v, line)
}

func (j *jsonReader) hasKey(v jsontree.Value) (found bool) {
	for _, name := range j.names[:j.keys] {
		visit(v, name, func(jsontree.Value) { found = true })
	}
	return found
}

// wraps reports whether v holds an array with a record that has a key.
func (j *jsonReader) wraps(v jsontree.Value, depth int) bool {
	for item := range v.Items() {
		if item.Kind() == jsontree.Object && j.hasKey(item) {
			return true
		}
	}
	for _, m := range v.Members() {
		if depth < maxWrapping && j.wraps(m, depth+1) {
			return true
		}
	}
	return false
}

// hasList reports whether v holds an array that is empty or has objects.
func hasList(v jsontree.Value, depth int) bool {
	for item := range v.Items() {
		return item.Kind() == jsontree.Object
	}
	for _, m := range v.Members() {
		if depth < maxWrapping && hasList(m, depth+1) {
			return true
		}
	}
	return v.Kind() == jsontree.Array
}

func (j *jsonReader) wrapper(path string, depth int) error {
	if depth == 0 {
		j.extent.Turn()
	}
	return j.items('}', func(c byte) error {
		if c != '"' {
			return j.unexpected("a member's name")
		}
		name, err := j.readValue()
		if err != nil {
			return err
		}
		if ok, _ := j.accept(':'); !ok { // unexpected meets any error again
			return j.unexpected("a colon")
		}
		if c, err = j.next(); err != nil {
			return err
		}
		return j.member(path, name.Text(), c, depth)
	})
}

// member reads the value of a wrapper's member, which starts with the byte first.
func (j *jsonReader) member(path, name string, first byte, depth int) error {
	line := j.line
	if first != '[' && (first != '{' || depth >= maxWrapping) {
		v, err := j.readValue()
		j.extent.Read(name, v, line)
		return err
	}
	v, _, _ := j.peekValue() // the read meets any error again
	if first == '{' {
		j.extent.Note(name, v, line)
		j.extent.Enter(name, jsontree.Object)
		defer j.extent.Leave()
		return j.wrapper(path+"."+name, depth+1)
	}
	l := &list{path: path + "." + name}
	err := j.array(l)
	if !l.proven && l.path != j.listPath {
		j.extent.Read(name, v, line)
	}
	return err
}

func (j *jsonReader) array(l *list) error {
	return j.items(']', func(byte) error {
		line := j.line
		v, err := j.readValue()
		switch {
		case err != nil:
			return err
		case v.Kind() == jsontree.Object:
			return j.record(l, v, line)
		case l == &j.top || l.proven:
			return errorAt(line, "%.40s is not an object, as each effect must be", v.Raw())
		}
		return nil
	})
}

func (j *jsonReader) hold(l *list, line int) error {
	if l.waiting = append(l.waiting, line); len(l.waiting) > maxKeyless {
		return noColumn(j.names[0], j.example)
	}
	return nil
}

func (j *jsonReader) record(l *list, v jsontree.Value, line int) error {
	if !l.proven {
		keyed := j.hasKey(v)
		if j.example == nil || keyed {
			j.example = memberPaths(v)
		}
		if !keyed {
			return j.hold(l, line)
		}
		if err := j.prove(l, line); err != nil {
			return err
		}
	}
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
	j.records++
	return j.each(Row{Line: line, Values: j.values})
}

func (j *jsonReader) prove(l *list, line int) error {
	if l != &j.top {
		if j.lists++; j.lists > 1 && l.path != j.listPath {
			return errorAt(line, "both %.64q and %.64q list records with the column; keep one, as with jq",
				j.listPath, l.path)
		}
		j.listPath = l.path
	}
	l.proven = true
	j.records += len(l.waiting)
	clear(j.values)
	for _, line := range l.waiting {
		if err := j.each(Row{Line: line, Values: j.values}); err != nil {
			return err
		}
	}
	return nil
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
