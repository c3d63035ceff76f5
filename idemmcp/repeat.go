package idemmcp

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
)

// Repeats says what becomes of a call with no intent and no key that equals an
// earlier one, whose answer was sent to the client: it may be a retry, or a second
// wish. If that answer is still to come, or did not reach the client, the call is
// always a retry. An unknown outcome always blocks it.
type Repeats string

const (
	// RepeatsAuto is the default: [RepeatsReplay], but it asks if the session has made another
	// write since it got the result, or if structured content would hide that this is a replay.
	RepeatsAuto Repeats = "auto"
	// RepeatsReplay gives the first result. It suits mail and payments.
	RepeatsReplay Repeats = "replay"
	// RepeatsAsk gives the first result as an error that says how to repeat on purpose.
	RepeatsAsk Repeats = "ask"
	// RepeatsRun runs the call again. It suits files, browsers and shells. An answer
	// that is lost after it was sent, as at a load balancer, lets a retry run too.
	RepeatsRun Repeats = "run"
)

func (r Repeats) check(c *settings.Check) {
	c.That(slices.Contains([]Repeats{"", RepeatsAuto, RepeatsReplay, RepeatsAsk, RepeatsRun}, r), "Repeats is %q: want auto, replay, ask or run", r)
}

func (g *Guard) repeatsOf(t *Tool) Repeats { return cmp.Or(t.Repeats, g.cfg.Repeats, RepeatsAuto) }

const repeatSchema = `{"type":"string","description":"Leave this out, also when you retry. Only to say that a call is another action, ` +
	`and no retry of an earlier one: the id given by the result that asked."}`

// takesRepeatOf reports whether a model can answer a question about a call of this tool.
func (g *Guard) takesRepeatOf(t *Tool) bool { return !g.cfg.NoRepeat || t.RepeatOf }

// repeatable reports whether it can also have an equal call run again.
func (g *Guard) repeatable(t *Tool) bool { return t.RepeatOf || !g.cfg.NoRepeat && t.Intent == nil }

// offersRepeat reports whether the tool's schema tells of repeat_of. Where equal calls run, or
// can never run, a question is rare, and says how to answer it.
func (g *Guard) offersRepeat(t Tool) bool {
	return g.repeatable(&t) && (t.Intent != nil || g.repeatsOf(&t) != RepeatsRun)
}

func idIn(v jsontree.Value) idempotency.ID {
	id, _ := idempotency.ParseID(strings.TrimSpace(v.Text())) // models fill in optional arguments with anything
	return id
}

// takeRepeatOf returns the arguments without repeat_of, unless that is the tool's
// own. It is taken out even where repeats are off, or it would make a new key.
func (c *toolCall) takeRepeatOf(ctx context.Context) ([]byte, error) {
	if c.args.Kind() == jsontree.Missing || c.args.Kind() == jsontree.Null {
		return nil, nil
	}
	v, err := c.args.Only(tool.RepeatArgument)
	if v.Kind() == jsontree.Missing && err == nil || c.definition(ctx).ownRepeat {
		return []byte(c.args.Raw()), nil
	}
	if err != nil {
		return nil, err
	}
	if c.listed.unanswered && idIn(v).IsZero() && v.Text() != "" && v.Kind() != jsontree.Null {
		return nil, errNotSent // it may be the tool's own, and the key depends on that
	}
	c.repeatOf = v
	return mcpwire.Edit(c.args, func(e *jsontree.Edits) { e.Remove(v) }), nil
}
