package config

import (
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/settings"
)

const maxTools = 10_000

// mcp reads the settings that hold for all of a server's tools.
func (d *decoder) mcp(n node, c *idemmcp.Config) {
	d.mapping(n, readers{
		"distrust_hints":    into(&c.DistrustHints, d.boolean),
		"repeats":           into(&c.Repeats, d.repeats),
		"repeat_of":         func(n node) { c.NoRepeat = !d.boolean(n) },
		"window":            into(&c.Window, d.duration),
		"max_message_bytes": into(&c.MaxMessageBytes, d.size(settings.ResponseBytesLimit>>20)),
	})
}

func (d *decoder) tools(n node) map[string]idemmcp.Tool {
	tools := map[string]idemmcp.Tool{}
	d.entries(n, maxTools, func(name string, n node) { tools[name] = d.tool(name, n) })
	return tools
}

func (d *decoder) tool(name string, n node) (t idemmcp.Tool) {
	before := d.failures
	given := d.mapping(n, readers{
		"guard":  func(n node) { t.Mode = idemmcp.Mode(d.oneOf(n, "auto", "always", "never")) },
		"intent": into(&t.Intent, d.intent),
		"labels": into(&t.Labels, d.labels),
		"is_error": func(n node) {
			effect := d.effect(n)
			t.ErrorsHaveNoEffect, t.ErrorsAreUnknown = effect == idempotency.EffectNone, effect == idempotency.EffectUnknown
			t.ErrorsAreDone = effect == idempotency.EffectDone
		},
		"repeat_of":         into(&t.RepeatOf, d.boolean),
		"answers":           into(&t.Answers, d.toolAnswers),
		"check_arguments":   func(n node) { t.NoArgumentCheck = !d.boolean(n) },
		"settle":            into(&t.Settle, d.duration),
		"effect":            into(&t.Effects, d.errorEffects),
		"reconcile":         later,
		"repeats":           into(&t.Repeats, d.repeats),
		"cancel":            func(n node) { t.PassCancel = d.oneOf(n, "hold", "pass") == 1 },
		"read_before_write": into(&t.ReadBeforeWrite, d.boolean),
		"shadow":            into(&t.Shadow, d.boolean),
		"ttl":               into(&t.TTL, d.duration),
		"wait":              into(&t.Wait, d.wait),
		"timeout":           into(&t.Timeout, d.duration),
	})
	if n := given["reconcile"]; n.given() {
		t.Reconcile = d.lookup(n, t.Intent)
	}
	if d.failures > before {
		return t
	}
	// What is left are the rules between settings, which the library knows.
	if err := t.Validate(name); err != nil {
		for message := range strings.SplitSeq(err.Error(), "\n") {
			d.failf(n, "%s", settingNames.Replace(message))
		}
	}
	return t
}

func (d *decoder) toolAnswers(n node) (answers []idemmcp.Answer) {
	for _, r := range d.answers(n) {
		if len(r.Statuses) > 0 {
			d.failf(n, "a tool's answer has no status: use where or contains")
		}
		a := idemmcp.Answer{Where: map[string][]string{}, Contains: r.Contains, Effect: idempotency.Effect(r.Effect)}
		for _, c := range r.Where {
			a.Where[c.Name] = c.Values
		}
		answers = append(answers, a)
	}
	return answers
}

var settingNames = strings.NewReplacer(
	"Repeats", "repeats", "Reconcile", "reconcile", "ReadBeforeWrite", "read_before_write", "Intent", "intent", ".Tool", ".tool",
	"Arguments", "arguments", "FoundText", "found_text", "AbsentText", "absent_text", "Found", "found",
	"List", "list", "Where", "where", "More", "more",
)

func (d *decoder) repeats(n node) idemmcp.Repeats {
	d.oneOf(n, "auto", "replay", "ask", "run")
	return idemmcp.Repeats(n.Value)
}

// oneOf returns the place of n's value among words.
func (d *decoder) oneOf(n node, words ...string) int {
	i := slices.Index(words, n.Value)
	if i < 0 {
		d.want(n, "one of "+strings.Join(words, ", "))
	}
	return max(i, 0)
}
