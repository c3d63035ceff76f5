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
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/tool"
)

// metaRPCError marks a saved body as a JSON-RPC error object. Any other body is a
// tool result, or whatever an operator gave in its place.
const metaRPCError = "error"

// An Answer says what some of a tool's answers mean. All of its conditions must hold.
type Answer struct {
	// Where has members' dotted names, each with the values that fit. It looks at a result's
	// structured content, or else at JSON in its text, or at a JSON-RPC error's object.
	Where map[string][]string

	// Contains is text to find there, or in the result's text.
	Contains string

	Effect idempotency.Effect
}

func rulesOf(answers []Answer) (rules answer.Rules) {
	for _, a := range answers {
		r := answer.Rule{Contains: a.Contains, Effect: effect.Effect(a.Effect)}
		for _, name := range slices.Sorted(maps.Keys(a.Where)) {
			r.Where = append(r.Where, answer.Condition{Name: name, Values: slices.Clone(a.Where[name])})
		}
		rules = append(rules, r)
	}
	return rules
}

// turnDown answers as the server would, if its list shows that it would not start the
// tool. From the server, that error would look like any other, and hold the intent's only key.
func (c *toolCall) turnDown(ctx context.Context) []byte {
	if !c.tool.checksArguments() {
		return nil
	}
	d := c.definition(ctx)
	if d.unlisted {
		c.g.cfg.Logger.LogAttrs(ctx, slog.LevelWarn, "idemmcp: refused a call to a tool that the server does not list; "+
			"if it has the tool, set check_arguments: false (NoArgumentCheck in Go)", slog.String("tool", fmt.Sprintf("%.128s", c.name)))
		return mcpwire.ErrorReply(c.m.ID.Raw(), codeInvalidParams, fmt.Sprintf("Unknown tool: %.128s", c.name))
	}
	args, _ := c.takeRepeatOf(ctx) // identify has refused a call for which this fails
	if err := tool.CheckArguments(d.inputSchema, args); err != nil {
		line := fmt.Sprintf("Not run: the arguments do not fit the tool's input schema: %.*s. Correct them, and call again.", maxLoggedRunes, err.Error())
		return c.resultReply(textResult(""), line, true, verdictMeta{Verdict: idempotency.VerdictNoEffect})
	}
	return nil
}

func (t *Tool) checksArguments() bool { return t.Intent != nil && !t.NoArgumentCheck }

// judge says what a server's response to a tool call means. A failure that nobody
// has vouched for gets no effect, and the engine decides.
func (c *toolCall) judge(ctx context.Context, response jsontree.Value) idempotency.Result {
	result, failure := response.Get("result"), response.Get("error")
	switch {
	case failure.Kind() == jsontree.Object:
		res := idempotency.Result{
			Status: http.StatusInternalServerError, Body: []byte(failure.Raw()), Meta: []byte(metaRPCError), Text: failure.Get("message").Text(),
		}
		res.Effect = c.tool.effectOf(res.Text, failure, c.errorEffect(ctx, failure))
		c.logFailure(res.Effect, res.Text, slog.String("code", fmt.Sprintf("%.20s", failure.Get("code").Raw())))
		if res.Effect == idempotency.EffectNone {
			res.Status = http.StatusBadRequest
		}
		return res
	case result.Kind() != jsontree.Object:
		return idempotency.Result{Status: http.StatusBadGateway, Effect: idempotency.EffectUnknown}
	case result.Get("resultType").Text() == "input_required":
		// The client comes back with the same arguments and the input, and that round must run.
		return idempotency.Result{Status: http.StatusAccepted, Effect: idempotency.EffectNone}
	}

	res := idempotency.Result{Status: http.StatusOK, Body: []byte(result.Raw()), Text: textOf(result)}
	if isTrue(result.Get("isError")) {
		res.Status, res.Effect = http.StatusInternalServerError, c.tool.isErrorEffect()
	}
	res.Effect = cmp.Or(declaredEffects[result.Get("_meta").Get(metaKey).Get("effect").Text()], res.Effect)
	doc := result.Get("structuredContent")
	if doc.Kind() == jsontree.Missing && len(c.tool.rules) > 0 {
		doc, _ = jsontree.Parse([]byte(res.Text)) // what is not JSON fits no Where
	}
	if res.Effect = c.tool.effectOf(res.Text, doc, res.Effect); res.Effect == idempotency.EffectUnknown {
		c.logFailure(res.Effect, res.Text)
	}
	return res
}

// declaredEffects are what a tool can say of its own call, in _meta.idempotency.effect.
var declaredEffects = map[string]idempotency.Effect{"done": idempotency.EffectDone, "none": idempotency.EffectNone, "unknown": idempotency.EffectUnknown}

// effectOf returns what the tool's Answers say of an answer, or else otherwise.
func (t *Tool) effectOf(text string, doc jsontree.Value, otherwise idempotency.Effect) idempotency.Effect {
	if len(t.rules) == 0 {
		return otherwise
	}
	said, doubt := t.rules.Of(answer.Answer{Text: []byte(text), JSON: doc})
	if doubt && otherwise == idempotency.EffectNone {
		otherwise = idempotency.EffectUnknown
	}
	return cmp.Or(idempotency.Effect(said), otherwise)
}

func (t *Tool) isErrorEffect() idempotency.Effect {
	switch {
	case t.ErrorsAreDone:
		return idempotency.EffectDone
	case t.ErrorsHaveNoEffect:
		return idempotency.EffectNone
	case t.ErrorsAreUnknown:
		return idempotency.EffectUnknown
	}
	return 0
}

func (t Tool) validateErrors() error {
	var errs []error
	if t.ErrorsHaveNoEffect && t.ErrorsAreUnknown {
		errs = append(errs, errors.New("ErrorsHaveNoEffect and ErrorsAreUnknown rule each other out"))
	}
	if t.ErrorsAreDone && (t.ErrorsHaveNoEffect || t.ErrorsAreUnknown) {
		errs = append(errs, errors.New("ErrorsAreDone rules out ErrorsHaveNoEffect and ErrorsAreUnknown"))
	}
	for i, rule := range rulesOf(t.Answers) {
		if err := rule.Validate(); err != nil {
			errs = append(errs, fmt.Errorf("answer %d: %w", i+1, err))
		}
	}
	for _, code := range slices.Sorted(maps.Keys(t.Effects)) {
		if e := t.Effects[code]; e != idempotency.EffectDone && e != idempotency.EffectNone && e != idempotency.EffectUnknown {
			errs = append(errs, fmt.Errorf("the code %d in Effects needs EffectDone, EffectNone or EffectUnknown", code))
		}
	}
	return errors.Join(errs...)
}

const (
	codeHeaderMismatch = -32020
	codeMethodNotFound = -32601
	codeInvalidParams  = -32602
)

func (c *toolCall) errorEffect(ctx context.Context, failure jsontree.Value) idempotency.Effect {
	code, err := strconv.Atoi(failure.Get("code").Raw())
	if err != nil {
		return 0
	}
	byTable := idempotency.Effect(effect.OfRPCError(code))
	switch {
	case c.tool.Effects[code] != 0:
		return c.tool.Effects[code]
	case (code == codeMethodNotFound || code == codeInvalidParams) && c.definition(ctx).unlisted:
		return idempotency.EffectNone
	case byTable == idempotency.EffectNone && code != codeHeaderMismatch && failure.Get("data").Kind() != jsontree.Object:
		// The protocol gives these errors data. A Go tool that wraps the error of
		// a call of its own, perhaps after its effect, sends that code without it.
		return 0
	}
	return byTable
}

const maxLoggedRunes = 1000

// logFailure keeps the server's own words, which the record of a freed key does not have.
func (c *toolCall) logFailure(effect idempotency.Effect, message string, attrs ...slog.Attr) {
	level, what := slog.LevelInfo, "idemmcp: the server answered a call with an error"
	if effect == idempotency.EffectUnknown {
		level, what = slog.LevelWarn, "idemmcp: the server's error leaves a call's outcome unknown"
	}
	attrs = append(attrs, slog.String("tool", fmt.Sprintf("%.128s", c.name)), slog.String("error", fmt.Sprintf("%.*s", maxLoggedRunes, message)))
	c.g.cfg.Logger.LogAttrs(context.Background(), level, what, attrs...)
}

func isTrue(v jsontree.Value) bool { return v.Raw() == "true" }
