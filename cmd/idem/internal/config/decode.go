package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/idempotency/idempotency/internal/settings"
)

// A Mistake is one thing that is wrong in a file.
type Mistake struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Message string `json:"message"`
}

// MistakesError lists all that is wrong in a file, in the order of its lines.
type MistakesError []Mistake

func (e MistakesError) Error() string {
	lines := make([]string, len(e))
	for i, m := range e {
		lines[i] = fmt.Sprintf("%s:%d: %s", m.File, m.Line, m.Message)
	}
	return strings.Join(lines, "\n")
}

const (
	maxMistakes = 200
	maxEntries  = 100 // of a list or a table inside a route
)

// A decoder reads YAML strictly. It goes on after a mistake, to report them all.
type decoder struct {
	file     string
	mistakes MistakesError
	warnings []Mistake
	failures int // also those that are not listed
}

// A node is a value in the file, with the name that messages give it.
type node struct {
	*yaml.Node
	name string
	line int // of its key, if it has one
}

func newNode(n *yaml.Node, name string, line int) node {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	return node{n, name, line}
}

func (n node) given() bool { return n.Node != nil }

func (d *decoder) failf(n node, format string, args ...any) {
	m := Mistake{d.file, n.line, fmt.Sprintf(format, args...)}
	if n.name != "" {
		m.Message = n.name + ": " + m.Message
	}
	// An alias brings the same mistake up again.
	if d.failures++; len(d.mistakes) < maxMistakes && !slices.Contains(d.mistakes, m) {
		d.mistakes = append(d.mistakes, m)
	}
}

func (d *decoder) want(n node, what string) {
	got := fmt.Sprintf("%.64q", n.Value)
	switch {
	case n.Kind == yaml.MappingNode:
		got = "a mapping"
	case n.Kind == yaml.SequenceNode:
		got = "a list"
	case n.Tag == "!!null":
		got = "nothing"
	}
	d.failf(n, "want %s, but got %s", what, got)
}

func (d *decoder) err() error {
	if len(d.mistakes) == 0 {
		return nil
	}
	slices.SortStableFunc(d.mistakes, func(a, b Mistake) int { return a.Line - b.Line })
	return d.mistakes
}

var syntaxError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)

// document parses the file's one document.
func (d *decoder) document(data []byte) (root node, ok bool) {
	var first, second yaml.Node
	parser := yaml.NewDecoder(bytes.NewReader(data))
	err := parser.Decode(&first)
	if errors.Is(err, io.EOF) {
		d.failf(node{line: 1}, "the file has no settings")
		return node{}, false
	}
	if err == nil {
		if err = parser.Decode(&second); err == nil {
			d.failf(node{line: second.Line}, "a second document starts here: want one")
		}
	}
	if err != nil && !errors.Is(err, io.EOF) {
		m := syntaxError.FindStringSubmatch(err.Error())
		line, _ := strconv.Atoi(m[1]) // the parser leaves out line 1
		d.failf(node{line: max(line, 1)}, "not valid YAML: %s", m[2])
		return node{}, false
	}
	return newNode(first.Content[0], "", first.Content[0].Line), true
}

// entries calls each for the keys of a mapping, and reports whether n is one.
func (d *decoder) entries(n node, limit int, each func(key string, value node)) bool {
	if n.Kind != yaml.MappingNode {
		d.want(n, "a mapping")
		return false
	}
	if len(n.Content) > 2*limit {
		d.failf(n, "has %d entries: want at most %d", len(n.Content)/2, limit)
		return false
	}
	seen := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		key := newNode(pair[0], n.name, pair[0].Line)
		switch first, repeated := seen[key.Value]; {
		case key.Kind != yaml.ScalarNode:
			d.want(key, "a name as the key")
		case repeated:
			d.failf(key, "%.64q is given twice, first on line %d", key.Value, first)
		default:
			seen[key.Value] = key.line
			each(key.Value, newNode(pair[1], strings.TrimPrefix(fmt.Sprintf("%s.%.64s", n.name, key.Value), "."), key.line))
		}
	}
	return true
}

// readers say how to read each key of a mapping.
type readers map[string]func(node)

// mapping reads a mapping with fixed keys, and returns the values that it has.
// It returns nil if n is not a mapping.
func (d *decoder) mapping(n node, known readers) map[string]node {
	given := map[string]node{}
	ok := d.entries(n, maxEntries, func(key string, value node) {
		if read := known[key]; read != nil {
			given[key] = value
			read(value)
			return
		}
		d.failf(node{name: n.name, line: value.line}, "unknown setting %.64q: want one of %s",
			key, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
	})
	if !ok {
		return nil
	}
	return given
}

// items calls each for the items of a list, which have the given name.
func (d *decoder) items(n node, name string, limit int, each func(node)) {
	switch {
	case n.Kind != yaml.SequenceNode:
		d.want(n, "a list, such as [a, b]")
	case len(n.Content) > limit:
		d.failf(n, "has %d entries: want at most %d", len(n.Content), limit)
	default:
		for _, item := range n.Content {
			each(newNode(item, name, item.Line))
		}
	}
}

// into returns the setting that stores what read makes of its value.
func into[T any](to *T, read func(node) T) func(node) {
	return func(n node) { *to = read(n) }
}

// later is the setting that is read once the others are known.
func later(node) {}

// text returns "" only after a mistake.
func (d *decoder) text(n node) string {
	if n.Kind != yaml.ScalarNode || n.Tag == "!!null" || n.Value == "" {
		d.want(n, "text")
		return ""
	}
	return n.Value
}

func (d *decoder) texts(n node) (list []string) {
	d.items(n, n.name, maxEntries, func(item node) {
		if s := d.text(item); s != "" {
			list = append(list, s)
		}
	})
	return list
}

func (d *decoder) boolean(n node) bool {
	if n.Kind != yaml.ScalarNode || n.Tag != "!!bool" {
		d.want(n, "true or false")
	}
	return strings.EqualFold(n.Value, "true")
}

func (d *decoder) headerName(n node) string {
	name := d.text(n)
	if name != "" && !settings.IsToken(name) {
		d.want(n, "the name of a header")
	}
	return name
}

var (
	withDays = regexp.MustCompile(`^(\d+(?:\.\d+)?)d(\d.*)?$`)
	byteSize = regexp.MustCompile(`^(\d{1,10}) ?(B|KiB|MiB|GiB)?$`)
)

func (d *decoder) duration(n node) time.Duration {
	days, rest := "0", n.Value
	if m := withDays.FindStringSubmatch(n.Value); m != nil {
		if days, rest = m[1], m[2]; rest == "" {
			rest = "0"
		}
	}
	perHour, err1 := time.ParseDuration(days + "h")
	part, err2 := time.ParseDuration(rest)
	total := 24*perHour + part
	if err1 != nil || err2 != nil || perHour > settings.DurationLimit/24 || !settings.IsDuration(total) {
		d.want(n, "a duration from 1ms to 50 years, such as 90s, 12h or 30d")
		return 0
	}
	return total
}

// wait reads a duration in which zero means "not at all", which the guard spells as negative.
func (d *decoder) wait(n node) time.Duration {
	if t, err := time.ParseDuration(n.Value); err == nil && t == 0 {
		return -1
	}
	return d.duration(n)
}

func (d *decoder) size(mostMiB int64) func(node) int64 {
	return func(n node) int64 {
		if m := byteSize.FindStringSubmatch(n.Value); m != nil {
			count, _ := strconv.ParseInt(m[1], 10, 64) // ten digits fit
			shift := map[string]int{"KiB": 10, "MiB": 20, "GiB": 30}[m[2]]
			if 0 < count && count <= mostMiB<<20>>shift {
				return count << shift
			}
		}
		d.want(n, fmt.Sprintf("a size from 1 byte to %dMiB, such as 4096, 64KiB or 4MiB", mostMiB))
		return 0
	}
}

// statusOf returns zero unless s is a final HTTP status.
func statusOf(s string) int {
	if status, err := strconv.Atoi(s); err == nil && len(s) == 3 && 200 <= status && status <= 599 {
		return status
	}
	return 0
}
