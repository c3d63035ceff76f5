package idemmcp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// A Lookup asks a read-only tool whether a call took effect. Set Found, or both
// FoundText and AbsentText. An answer that they do not decide leaves the outcome
// unknown.
type Lookup struct {
	// Tool is the tool to call. The server must mark it readOnlyHint, or the
	// config exempt it.
	Tool string

	// Arguments gives each of its arguments a dotted path into the guarded call's.
	Arguments map[string]string

	// Found is a dotted path into the answer's structured content, or into its
	// text read as JSON; "." is the whole. There true, or a list with something in
	// it, means that the call took effect; false or an empty list, that it did not.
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
	if (l.Found != "") == byText || !byText && l.FoundText+l.AbsentText != "" {
		errs = append(errs, errors.New("a Reconcile needs either Found, or both FoundText and AbsentText"))
	}
	if byText && (strings.Contains(l.FoundText, l.AbsentText) || strings.Contains(l.AbsentText, l.FoundText)) {
		errs = append(errs, errors.New("Reconcile.FoundText and AbsentText must not contain each other"))
	}
	if len(l.Arguments) == 0 {
		errs = append(errs, errors.New("Reconcile.Arguments is empty, so the look-up could not tell one call from another"))
	}
	for _, name := range slices.Sorted(maps.Keys(l.Arguments)) {
		if slices.Contains(strings.Split(l.Arguments[name], "."), "") {
			errs = append(errs, fmt.Errorf("Reconcile.Arguments has %q for %q: want a dotted path", l.Arguments[name], name))
		}
	}
	return errors.Join(errs...)
}

func (c *toolCall) lookUp(ctx context.Context) (idempotency.Result, error) {
	l := c.tool.Reconcile
	if c.g.guards(l.Tool, func() bool { return c.findTool(ctx, l.Tool).readOnly }) {
		return idempotency.Result{}, fmt.Errorf("the look-up tool %q is not known to be read-only", l.Tool)
	}
	var args []string
	for name, path := range l.Arguments {
		v := walk(c.args, path)
		if v.Kind() == jsontree.Missing || v.Kind() == jsontree.Null {
			return idempotency.Result{}, fmt.Errorf("the call has no one value for %q, which the look-up needs", path)
		}
		args = append(args, string(quote(name))+":"+v.Raw())
	}
	answer, err := c.ask(ctx, methodCall, l.Tool, fmt.Sprintf(`"name":%s,"arguments":{%s},`, quote(l.Tool), strings.Join(args, ",")))
	if err != nil {
		return idempotency.Result{}, err
	}
	text := textOf(answer)
	if err := l.decide(answer, text); err != nil {
		return idempotency.Result{}, err
	}
	return idempotency.Result{Status: http.StatusOK, Body: []byte(textResult(l.Tool + " shows: " + text).Raw())}, nil
}

// decide returns nil if the answer shows the effect.
func (l *Lookup) decide(answer jsontree.Value, text string) error {
	failed := isTrue(answer.Get("isError"))
	var found, absent bool
	if l.Found == "" {
		// Many tools report "no such thing" as an error.
		found, absent = strings.Contains(text, l.FoundText), strings.Contains(text, l.AbsentText)
	} else if !failed {
		v := answer.Get("structuredContent")
		if v.Kind() == jsontree.Missing {
			v, _ = jsontree.Parse([]byte(text)) // what is not JSON decides nothing
		}
		if l.Found != "." {
			v = walk(v, l.Found)
		}
		found, absent = isTrue(v) || v.Kind() == jsontree.Array && !v.Empty(), v.Raw() == "false" || v.Kind() == jsontree.Array && v.Empty()
	}
	switch {
	case found && !absent && !failed:
		return nil
	case absent && !found:
		return idempotency.ErrDidNotHappen
	}
	return fmt.Errorf("the answer of %q does not say whether the call took effect", l.Tool)
}

// walk follows a dotted path. An ambiguous member counts as missing.
func walk(v jsontree.Value, path string) jsontree.Value {
	for name := range strings.SplitSeq(path, ".") {
		var err error
		if v, err = v.Only(name); err != nil {
			return jsontree.Value{}
		}
	}
	return v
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
