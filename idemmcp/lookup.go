package idemmcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect/lookup"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

// A Lookup asks a read-only tool whether a call took effect. Set List, or Found,
// or both FoundText and AbsentText. An answer that they do not decide leaves the
// outcome unknown.
//
// Ask by each field of the intent, in Arguments or Where, and by nothing that it
// ignores. [New] warns of a look-up that does otherwise, and what such a look-up
// could have got wrong leaves the outcome unknown too.
type Lookup struct {
	// Tool is the tool to call. The server must mark it readOnlyHint, or the
	// config exempt it.
	Tool string

	// Arguments gives each of its arguments a dotted path into the guarded call's.
	// It may be empty if Where is not.
	Arguments map[string]string

	// List is the dotted path of a list in the answer's structured content, or in its
	// text read as JSON; "." is the whole. An item that meets Where means that the
	// call took effect; a complete list in which each item clearly differs, that it did not.
	List string

	// Where gives members of an item the dotted paths of the call's arguments that
	// they must equal. Without it, any item counts.
	Where map[string]string

	// More is the dotted path of what says that the list has another page. It must be
	// there, and be false, null, zero or empty, for the list to count as complete.
	More string

	// Found is a path as List is. There true means that the call took effect, and
	// false that it did not. A list there is read as List's is.
	Found string

	// FoundText and AbsentText decide by which of them the answer's text contains.
	FoundText, AbsentText string
}

func (l *Lookup) validate(guarded string) error {
	if l == nil {
		return nil
	}
	var errs []error
	if l.Tool == "" || l.Tool == guarded {
		errs = append(errs, errors.New("Reconcile.Tool must name another, read-only tool"))
	}
	byText := l.FoundText != "" && l.AbsentText != ""
	ways := slices.DeleteFunc([]string{l.List, l.Found, l.FoundText + l.AbsentText}, func(s string) bool { return s == "" })
	if len(ways) != 1 || !byText && l.FoundText+l.AbsentText != "" {
		errs = append(errs, errors.New("a Reconcile needs either List, or Found, or both FoundText and AbsentText"))
	}
	if l.List == "" && (len(l.Where) > 0 || l.More != "") {
		errs = append(errs, errors.New("Reconcile.Where and More need List"))
	}
	if byText && (strings.Contains(l.FoundText, l.AbsentText) || strings.Contains(l.AbsentText, l.FoundText)) {
		errs = append(errs, errors.New("Reconcile.FoundText and AbsentText must not contain each other"))
	}
	if len(l.asked()) == 0 {
		errs = append(errs, errors.New("Reconcile.Arguments and Where are empty, so the look-up could not tell one call from another"))
	}
	checkPaths := func(setting string, paths ...string) {
		for _, path := range paths {
			if slices.Contains(strings.Split(path, "."), "") {
				errs = append(errs, fmt.Errorf("%s has %q: want a dotted path", "Reconcile."+setting, path))
			}
		}
	}
	checkPaths("Arguments", slices.Sorted(maps.Values(l.Arguments))...)
	for _, item := range slices.Sorted(maps.Keys(l.Where)) {
		checkPaths("Where", item, l.Where[item])
	}
	if l.List != "" && l.List != "." {
		checkPaths("List", l.List)
	}
	if l.More != "" {
		checkPaths("More", l.More)
	}
	return errors.Join(errs...)
}

// asked returns the call's arguments that the look-up goes by.
func (l *Lookup) asked() []string {
	return slices.Concat(slices.Sorted(maps.Values(l.Arguments)), slices.Sorted(maps.Values(l.Where)))
}

func (t Tool) warnOfLookup(log *slog.Logger, name string) {
	if t.Reconcile == nil || t.Intent == nil {
		return
	}
	for _, warning := range lookup.Warnings(t.Reconcile.asked(), t.Intent.Fields, t.Intent.Ignore) {
		log.LogAttrs(context.Background(), slog.LevelWarn, "idemmcp: a look-up does not fit its intent",
			slog.String("tool", name), slog.String("warning", warning))
	}
}

func (c *toolCall) lookUp(ctx context.Context) (idempotency.Result, error) {
	l := c.tool.Reconcile
	if c.g.guards(l.Tool, func() bool { return c.findTool(ctx, l.Tool).readOnly }) {
		return idempotency.Result{}, fmt.Errorf("the look-up tool %q is not known to be read-only", l.Tool)
	}
	search, err := c.search()
	if err != nil {
		return idempotency.Result{}, err
	}
	if search.MustShow {
		search.IsAnothers = c.knownWrites(ctx, search.Omitted)
	}
	var args []string
	for name, path := range l.Arguments {
		v := lookup.At(c.args, path)
		if v.Kind() == jsontree.Missing || v.Kind() == jsontree.Null {
			return idempotency.Result{}, fmt.Errorf("the call has no one value for %q, which the look-up needs", path)
		}
		args = append(args, string(mcpwire.Quote(name))+":"+v.Raw())
	}
	answer, err := c.ask(ctx, mcpwire.MethodCall, l.Tool, fmt.Sprintf(`"name":%s,"arguments":{%s},`, mcpwire.Quote(l.Tool), strings.Join(args, ",")))
	if err != nil {
		return idempotency.Result{}, err
	}
	shown, err := l.decide(answer, search)
	if errors.Is(err, lookup.ErrAbsent) {
		err = c.believeAbsent(ctx)
	}
	if err != nil {
		return idempotency.Result{}, err
	}
	return idempotency.Result{Status: http.StatusOK, Body: []byte(textResult(l.Tool + " shows: " + shown).Raw())}, nil
}

// maxCompared is how many arguments a call can have where all of them are its intent.
const maxCompared = 100

// search says what this call looks like in the look-up's answer.
func (c *toolCall) search() (lookup.Search, error) {
	l, spec := c.tool.Reconcile, c.tool.spec(c.name)
	s := lookup.Search{List: cmp.Or(l.List, l.Found), More: l.More, MustShow: len(spec.Fields) > 0, Values: map[string]string{}}
	for item, path := range l.Where {
		v := lookup.At(c.args, path)
		if kind := v.Kind(); kind != jsontree.String && kind != jsontree.Number && kind != jsontree.Bool {
			return s, fmt.Errorf("the call's %q is not one text, number or truth value, which the look-up needs", path)
		}
		s.Where, s.Values[path] = append(s.Where, lookup.Condition{Item: item, Field: path}), v.Text()
	}
	s.Omitted = lookup.Omitted(spec.Fields, l.asked())
	if len(spec.Fields) == 0 {
		// Every argument tells calls apart, though few records show them all.
		for name := range c.args.Members() {
			if len(s.Omitted) == maxCompared {
				return s, fmt.Errorf("the call has more than %d arguments to compare: give the tool an intent with fields", maxCompared)
			}
			s.Omitted = append(s.Omitted, name)
		}
		s.Omitted = lookup.Omitted(s.Omitted, slices.Concat(l.asked(), lookup.Ignored(s.Omitted, spec.Ignore)))
	}
	for _, field := range s.Omitted {
		s.Values[field] = lookup.At(c.args, field).Text()
	}
	return s, nil
}

// knownWrites returns a test of whether an item is the effect of another call of this
// tool: with the item's values in the omitted fields, the intent is one that is done.
// That proves that the server shows those values as they were sent. One call accounts
// for one item.
func (c *toolCall) knownWrites(ctx context.Context, omitted []string) func(jsontree.Value) bool {
	seen := map[string]bool{}
	return func(item jsontree.Value) bool {
		shown := true
		args := mcpwire.Edit(c.args, func(e *jsontree.Edits) {
			for _, field := range omitted {
				ours, its := lookup.At(c.args, field), lookup.At(item, field)
				if shown = shown && ours.Kind() != jsontree.Missing && its.Kind() != jsontree.Missing; shown {
					e.Replace(ours, []byte(its.Raw()))
				}
			}
		})
		other, err := c.tool.spec(c.name).JSON(args, c.who.header)
		if err != nil || !shown || seen[other.Key] || len(seen) == maxCompared {
			return false
		}
		seen[other.Key] = true
		info, err := c.g.guard.Lookup(ctx, idempotency.RecordID(c.who.scope, c.g.storedKey("i:"+other.Key)))
		return err == nil && info.State == idempotency.StateDone && info.Response.Status < http.StatusBadRequest
	}
}

// believeAbsent returns ErrDidNotHappen, unless a lost attempt may have had other
// values than those that were asked by.
func (c *toolCall) believeAbsent(ctx context.Context) error {
	ignored := lookup.Ignored(c.tool.Reconcile.asked(), c.tool.spec(c.name).Ignore)
	if len(ignored) == 0 || c.tool.ReadBeforeWrite && c.holdsKey(ctx) {
		return idempotency.ErrDidNotHappen
	}
	return fmt.Errorf("the look-up found nothing, but it asks by %q, which the intent ignores", ignored)
}

// holdsKey tells the read before a write from the look-up of a lost attempt. To
// doubt the first would stop every call of the tool.
func (c *toolCall) holdsKey(ctx context.Context) bool {
	id, _ := idempotency.IDFromContext(ctx)
	info, err := c.g.guard.Lookup(ctx, id)
	return err == nil && info.State == idempotency.StateRunning
}

// decide returns the part of the answer that shows the effect.
func (l *Lookup) decide(answer jsontree.Value, search lookup.Search) (string, error) {
	text, failed, doc := textOf(answer), isTrue(answer.Get("isError")), answer.Get("structuredContent")
	if doc.Kind() == jsontree.Missing {
		doc, _ = jsontree.Parse([]byte(text)) // what is not JSON decides nothing
	}
	var found, absent bool
	switch v := lookup.At(doc, search.List); {
	case l.FoundText != "":
		// Many tools report "no such thing" as an error.
		found, absent = strings.Contains(text, l.FoundText), strings.Contains(text, l.AbsentText)
	case failed:
	case l.List != "" || v.Kind() == jsontree.Array:
		item, err := search.Find(doc, nil)
		return item.Raw(), err
	default:
		found, absent = isTrue(v), v.Raw() == "false"
	}
	switch {
	case found && !absent && !failed:
		return text, search.Check(doc)
	case absent && !found:
		return "", lookup.ErrAbsent
	case failed:
		return "", fmt.Errorf("the look-up tool %q failed: %.200q", l.Tool, text)
	}
	return "", fmt.Errorf("the answer of %q does not say whether the call took effect", l.Tool)
}

func textOf(result jsontree.Value) string {
	var parts []string
	for item := range result.Get("content").Items() {
		if item.Get("type").Text() == "text" {
			parts = append(parts, item.Get("text").Text())
		}
	}
	if parts == nil {
		return result.Get("structuredContent").Raw()
	}
	return strings.Join(parts, "\n")
}
