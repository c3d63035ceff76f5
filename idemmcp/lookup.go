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
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/tool"
)

// A Lookup asks a read-only tool whether a call took effect. Set List, or Found,
// or both FoundText and AbsentText. An answer that they do not decide leaves the
// outcome unknown.
//
// Ask by each field and header of the intent, in Arguments or Where; with no fields,
// that is each argument that is not ignored. A look-up that leaves one out can show
// that a call had no effect, but never that it had. To ask by what the intent ignores is a mistake.
type Lookup struct {
	// Tool is the tool to call. The server must mark it readOnlyHint, or the
	// config exempt it.
	Tool string

	// Arguments gives each of its arguments a dotted path into the guarded call's,
	// or the name of one of the intent's Headers, spelled as it is there.
	// It may be empty if Where is not.
	Arguments map[string]string

	// List is the dotted path of a list in the answer's structured content, or in its
	// text read as JSON; "." is the whole. An item that meets Where means that the
	// call took effect; a complete list in which each item clearly differs, that it did not.
	List string

	// Where gives members of an item the dotted paths of the call's arguments that
	// they must equal, or the names of the intent's Headers. Without it, any item counts.
	Where map[string]string

	// More, which List needs, is the dotted path of what says that the list has another
	// page. It must be there, and be false, null, zero or empty, for the list to count as
	// complete. Put "?" after it if the last page leaves it out. "none" says that there is only one page.
	More string

	// Found is the dotted path of a member that only a real result has, such as an id.
	// False there means that the call did not take effect. If it is missing, null, zero
	// or empty, the look-up cannot tell. With "." the whole answer must be true, false or a list.
	Found string

	// FoundText and AbsentText decide by which of them the answer's text contains.
	FoundText, AbsentText string
}

func (l *Lookup) validate(guarded string, spec intent.Spec) error {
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
	if l.List != "" && l.More == "" {
		errs = append(errs, errors.New(`Reconcile.List needs More, or one page could pass for the whole list: `+
			`name the member that says there is another page, as in More: "has_more", or add More: "none" if there never is one`))
	}
	fields, _ := lookup.SplitHeaders(l.asked(), spec.Fields, spec.Headers)
	if err := lookup.CheckIgnored(fields, spec.Ignore); err != nil {
		errs = append(errs, fmt.Errorf("the Reconcile %w", err))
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
	if l.Found != "" && l.Found != "." {
		checkPaths("Found", l.Found)
	}
	if l.More != "" {
		checkPaths("More", strings.TrimSuffix(l.More, "?"))
	}
	return errors.Join(errs...)
}

// asked returns the call's arguments and headers that the look-up goes by.
func (l *Lookup) asked() []string {
	return slices.Concat(slices.Sorted(maps.Values(l.Arguments)), slices.Sorted(maps.Values(l.Where)))
}

func (t Tool) warnOfLookup(log *slog.Logger, name string) {
	if t.Reconcile == nil || t.Intent == nil {
		return
	}
	if omitted := lookup.Unasked(t.Reconcile.asked(), t.Intent.Fields, t.Intent.Headers); len(omitted) > 0 {
		log.LogAttrs(context.Background(), slog.LevelWarn, "idemmcp: a look-up does not fit its intent",
			slog.String("tool", name), slog.String("warning", lookup.Warning(omitted)))
	}
}

func (c *toolCall) lookUp(ctx context.Context) (idempotency.Result, error) {
	l := c.tool.Reconcile
	if c.g.guards(l.Tool, func() bool { return c.findTool(ctx, l.Tool).readOnly }) {
		return idempotency.Result{}, notReadOnly(l.Tool)
	}
	spec := c.tool.spec(c.name)
	fields, _ := lookup.SplitHeaders(l.asked(), spec.Fields, spec.Headers)
	if idempotency.IsCorrection(ctx) && c.mayAskOtherwise(fields, spec.Fields) {
		return idempotency.Result{}, idempotency.ErrRequestMismatch
	}
	search, err := c.search()
	if err != nil {
		return idempotency.Result{}, err
	}
	if omitted := lookup.Omitted(spec.Fields, fields); len(omitted) > 0 {
		search.IsAnothers = c.knownWrites(ctx, omitted)
	}
	args, err := c.lookUpArguments()
	if err != nil {
		return idempotency.Result{}, err
	}
	answer, err := c.ask(ctx, mcpwire.MethodCall, l.Tool, fmt.Sprintf(`"name":%s,"arguments":{%s},`, mcpwire.Quote(l.Tool), strings.Join(args, ",")))
	if err != nil {
		return idempotency.Result{}, err
	}
	shown, err := l.decide(answer, search)
	if errors.Is(err, lookup.ErrAbsent) {
		err = idempotency.ErrDidNotHappen
	}
	if err != nil {
		return idempotency.Result{}, err
	}
	return idempotency.Result{Status: http.StatusOK, Body: []byte(textResult(l.Tool + lookUpShows + shown).Raw())}, nil
}

func notReadOnly(name string) error {
	return fmt.Errorf("the look-up tool %q is not known to be read-only: the server must list it with readOnlyHint, or the config give it guard: never", name)
}

// checkLookUp says why lookUp would not reach its tool, however often the model called again.
func (c *toolCall) checkLookUp(ctx context.Context) error {
	name := c.tool.Reconcile.Tool
	if c.g.guards(name, func() bool { d := c.findTool(ctx, name); return d.readOnly || d.unanswered }) {
		return notReadOnly(name)
	}
	_, searchErr := c.search()
	_, err := c.lookUpArguments()
	return cmp.Or(searchErr, err)
}

// lookUpArguments returns the members of the look-up's arguments.
func (c *toolCall) lookUpArguments() (args []string, _ error) {
	for name, path := range c.tool.Reconcile.Arguments {
		v := c.askedValue(path)
		if v.Kind() == jsontree.Missing || v.Kind() == jsontree.Null {
			return nil, fmt.Errorf("the call has no one value for %q, which the look-up needs", path)
		}
		args = append(args, string(mcpwire.Quote(name))+":"+v.Raw())
	}
	return args, nil
}

// lookUpShows stands between the look-up's name and what it found, in a saved result.
const lookUpShows = " shows: "

// mayAskOtherwise reports whether another call with this one's key can have another look-up:
// by an argument that is not in the key, or by sending a number, since "7.0" and "7" give one key.
func (c *toolCall) mayAskOtherwise(asked, keyFields []string) bool {
	for _, path := range c.tool.Reconcile.Arguments {
		if v := c.askedValue(path); jsontree.IsNumber(v.Text()) || v.Kind() == jsontree.Array || v.Kind() == jsontree.Object {
			return true
		}
	}
	return len(keyFields) > 0 && len(lookup.Omitted(asked, keyFields)) > 0
}

// askedValue returns the argument, or the intent's header, that a look-up names.
func (c *toolCall) askedValue(name string) jsontree.Value {
	spec := c.tool.spec(c.name)
	if _, headers := lookup.SplitHeaders([]string{name}, spec.Fields, spec.Headers); len(headers) == 0 {
		return lookup.At(c.args, name)
	}
	v, _ := jsontree.Parse(mcpwire.Quote(strings.TrimSpace(c.who.header.Get(name)))) // a quoted text is JSON
	return v
}

// search says what this call looks like in the look-up's answer.
func (c *toolCall) search() (lookup.Search, error) {
	l, spec := c.tool.Reconcile, c.tool.spec(c.name)
	s := lookup.Search{List: cmp.Or(l.List, l.Found), More: l.More, Values: map[string]string{}}
	for item, path := range l.Where {
		v := c.askedValue(path)
		if kind := v.Kind(); kind != jsontree.String && kind != jsontree.Number && kind != jsontree.Bool {
			return s, fmt.Errorf("the call's %q is not one text, number or truth value, which the look-up needs", path)
		}
		s.Where, s.Values[path] = append(s.Where, lookup.Condition{Item: item, Field: path}), v.Text()
	}
	s.Omitted = lookup.Unasked(l.asked(), spec.Fields, spec.Headers)
	if len(spec.Fields) == 0 { // every argument tells calls apart
		fields, _ := lookup.SplitHeaders(l.asked(), nil, spec.Headers)
		covered := slices.Concat(fields, spec.Ignore, tool.KeyArguments)
		if c.repeatOf.Kind() != jsontree.Missing {
			covered = append(covered, tool.RepeatArgument)
		}
		s.Omitted = append(s.Omitted, lookup.Uncovered(c.args, covered)...)
	}
	return s, nil
}

// maxKnownWrites is how many items of a list are checked against the store.
const maxKnownWrites = 100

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
		if err != nil || !shown || seen[other.Key] || len(seen) == maxKnownWrites {
			return false
		}
		seen[other.Key] = true
		info, err := c.g.guard.Lookup(ctx, c.g.calls.IntentID(c.who.scope, other.Key))
		return err == nil && info.State == idempotency.StateDone && info.Response.Status < http.StatusBadRequest
	}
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
	case l.List != "":
		item, err := search.Find(doc, nil)
		return item.Raw(), err
	case v.Kind() == jsontree.Array:
		for item := range v.Items() {
			if lookup.ShowsResult(item) {
				return item.Raw(), search.CheckAsked()
			}
		}
		return "", fmt.Errorf("the list at %q shows nothing, but it may be one page of several: set list and more in place of found", l.Found)
	default:
		// A tool has no status, so an answer as such shows nothing.
		found, absent = isTrue(v) || l.Found != "." && lookup.ShowsResult(v), v.Raw() == "false"
	}
	switch {
	case found && !absent && !failed:
		return text, search.CheckAsked()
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
