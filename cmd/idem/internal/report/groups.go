package report

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
)

const (
	// maxGroups bounds routes, tools and the parts of paths together. Writes that would need more share one line.
	maxGroups = 20_000
	otherName = "(other)"

	// So many different words in one place are ids: after a plural, as in /users/alice, and anywhere.
	manyMembers = 10
	manyWords   = 200

	anyID = "{}"
)

// A group is a route or a tool. Those of paths that no pattern names form a tree,
// with a level for each segment.
type group struct {
	id     groupID
	kind   Kind
	name   string
	writes []*write

	segment  string
	parent   *group
	children map[string]*group
	allIDs   bool   // each segment below it is an id
	mergedTo *group // once its own segment has proved to be one

	pattern []string // of a route: its method, then its segments in lower case or anyID
}

// A groupID is a place in groups.all.
type groupID uint16

type groupName struct {
	kind Kind
	name string
}

type groups struct {
	named map[groupName]*group
	root  group
	other group
	all   []*group // first the other
}

func newGroups() *groups {
	gs := &groups{named: map[groupName]*group{}, other: group{kind: Route, name: otherName}}
	gs.add(&gs.other)
	return gs
}

func (gs *groups) add(g *group) { g.id, gs.all = groupID(len(gs.all)), append(gs.all, g) }

// of returns an entry's group, and a hash of its endpoint that all spellings of a path share.
func (gs *groups) of(e idempotency.Entry) (*group, uint64) {
	if e.Front == "mcp" {
		return gs.byName(Tool, e.Operation), hash(e.Operation)
	}
	method, path, isPath := strings.Cut(e.Operation, " /")
	if route := e.Shadow.Route; route != "" && (!isPath || !strings.HasSuffix(route, "/") && !strings.HasSuffix(route, "...}")) {
		if isPath && !strings.ContainsAny(route, " \t") {
			route = method + " " + route
		}
		return gs.byName(Route, route), hash(e.Operation)
	}
	if !isPath { // the name of an intent
		return gs.byName(Route, e.Operation), hash(e.Operation)
	}
	g, endpoint := gs.child(&gs.root, method), join(hash(e.Shadow.Route), hash(method))
	for segment := range strings.FieldsFuncSeq(path, func(c rune) bool { return c == '/' }) {
		if isID(segment) {
			g = gs.child(g, anyID)
		} else {
			g, segment = gs.child(g, segment), strings.ToLower(segment)
		}
		endpoint = join(endpoint, hash(segment))
	}
	return g, endpoint
}

func (gs *groups) byName(kind Kind, name string) *group {
	g := gs.named[groupName{kind, name}]
	if g == nil {
		if len(gs.all) > maxGroups {
			return &gs.other
		}
		g = &group{kind: kind, name: strings.Clone(name)}
		gs.named[groupName{kind, g.name}] = g
		gs.add(g)
	}
	return g
}

var numberedWord = regexp.MustCompile(`^(?i:v\d{1,2}(\.\d+)?((alpha|beta)\d*)?|oauth2|2fa|3ds|s3|ec2|ipv[46]|[a-z]2[a-z])$`)

// isID reports whether a segment looks like a number, a code or an address.
func isID(segment string) bool {
	return strings.ContainsAny(segment, "0123456789@") && !numberedWord.MatchString(segment)
}

func (gs *groups) child(g *group, segment string) *group {
	if g.allIDs {
		segment = anyID
	}
	key := strings.ToLower(segment) // as the proxy matches
	if c := g.children[key]; c != nil {
		return c
	}
	if g == &gs.other || len(gs.all) > maxGroups {
		return &gs.other
	}
	c := &group{kind: Route, segment: strings.Clone(segment), parent: g}
	gs.add(c)
	g.adopt(strings.Clone(key), c)
	if n := len(g.children); g != &gs.root && (n >= manyWords || n >= manyMembers && strings.HasSuffix(g.segment, "s")) {
		g.mergeChildren()
	}
	return c.final()
}

func (g *group) adopt(key string, c *group) {
	if g.allIDs {
		key, c.segment = anyID, anyID
	}
	if g.children == nil {
		g.children = map[string]*group{}
	}
	twin := g.children[key]
	if twin == nil {
		g.children[key], c.parent = c, g
		return
	}
	if c.allIDs {
		twin.mergeChildren()
	}
	for key, below := range c.children {
		twin.adopt(key, below)
	}
	c.mergedTo, c.children = twin, nil
}

func (g *group) mergeChildren() {
	children := g.children
	g.children, g.allIDs = nil, true
	for key, c := range children {
		g.adopt(key, c)
	}
}

func (g *group) final() *group {
	for g.mergedTo != nil {
		g = g.mergedTo
	}
	return g
}

// holding returns the group of a write, once all have been read.
func (gs *groups) holding(w *write) *group { return gs.all[w.group].final() }

// sorted hands each write to its group, and returns the groups that have any, the busiest first.
func (gs *groups) sorted(writes []*write) (all []*group) {
	for _, w := range writes {
		g := gs.holding(w)
		if g.writes = append(g.writes, w); len(g.writes) == 1 {
			all = append(all, g)
		}
	}
	for _, g := range all {
		if g.parent != nil {
			g.name = g.spelled()
		}
		if method, path, ok := strings.Cut(g.name, "/"); ok && g.kind == Route {
			g.pattern = patternOf(method, path)
		}
	}
	slices.SortStableFunc(all, func(a, b *group) int { return cmp.Or(len(b.writes)-len(a.writes), cmp.Compare(a.name, b.name)) })
	return all
}

// spelled returns a group of the tree as a pattern, such as POST /accounts/{id}/cards/{id2}.
func (g *group) spelled() string {
	var parts []string
	for ; g.parent != nil; g = g.parent {
		parts = append(parts, g.segment)
	}
	slices.Reverse(parts)
	ids := 0
	for i, part := range parts {
		if part != anyID {
			continue
		}
		if ids, parts[i] = ids+1, "{id}"; ids > 1 {
			parts[i] = "{id" + strconv.Itoa(ids) + "}"
		}
	}
	return parts[0] + " /" + cmp.Or(strings.Join(parts[1:], "/"), "{$}")
}

func patternOf(methodAndHost, path string) []string {
	method, _, _ := strings.Cut(methodAndHost, " ")
	pattern := []string{method}
	for segment := range strings.SplitSeq(strings.ToLower(path), "/") {
		switch {
		case segment == "{$}":
		case strings.HasPrefix(segment, "{"):
			pattern = append(pattern, anyID)
		default:
			pattern = append(pattern, segment)
		}
	}
	return pattern
}

// covers reports whether a rule for g could govern writes of other, which are no part of its evidence.
func (g *group) covers(other *group) bool {
	if g == other || g.pattern == nil || len(g.pattern) != len(other.pattern) {
		return false
	}
	wider, narrower := false, false
	for i, mine := range g.pattern {
		switch theirs := other.pattern[i]; {
		case mine == theirs:
		case mine == anyID:
			wider = true
		case theirs == anyID:
			narrower = true
		default:
			return false
		}
	}
	return wider || !narrower
}
