package idemmcp

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
)

// Repeats says what becomes of a call with no intent and no key that equals an
// earlier one, whose answer was sent to the client: it may be a retry, or a second
// wish. If that answer is still to come, or did not reach the client, the call is
// always a retry. An unknown outcome always blocks it.
type Repeats string

const (
	// RepeatsAuto is the default: [RepeatsReplay], but it asks if the tool says that it
	// sets state, and the session has made another write since it got the result.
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

// notesDelivery reports whether another process would have to know that an answer was sent.
func (r Repeats) notesDelivery() bool { return r == RepeatsAsk || r == RepeatsRun }

// An action and its deliberate repeats take turns in a ring of records. As the
// ring's ids follow from the key, any call can see all of it: a repeat that is
// running or unknown holds up a plain call too, even after the first record has
// expired. One place stays empty, to show where the ring ends.
const turns = 16

const (
	repeatArgument = "repeat_of"
	repeatSchema   = `{"type":"string","description":"Leave this out, also when you retry. Only to do again on purpose ` +
		`what was already done with these same arguments: the id given by the result that said so."}`
)

func turnKey(key string, turn int) string {
	if turn == 0 {
		return key
	}
	return key + "\x00" + strconv.Itoa(turn)
}

func (g *Guard) repeatable(t *Tool) bool { return !g.cfg.NoRepeat && t.Intent == nil }

// offersRepeat reports whether the model is told of repeat_of. Where equal calls run, it has no use.
func (g *Guard) offersRepeat(t Tool) bool { return g.repeatable(&t) && g.repeatsOf(&t) != RepeatsRun }

func (c *toolCall) repeatable() bool {
	return c.g.repeatable(&c.tool) && !c.explicit && (c.listed == nil || !c.listed.ownRepeat)
}

func (c *toolCall) asksForRepeat() bool { return isID(c.repeatOf) && c.repeatable() }

func isID(v jsontree.Value) bool {
	_, err := idempotency.ParseID(strings.TrimSpace(v.Text()))
	return err == nil
}

// takeRepeatOf returns the arguments without repeat_of, unless that is the tool's
// own. It is taken out even where repeats are off, or it would make a new key.
func (c *toolCall) takeRepeatOf(ctx context.Context) ([]byte, error) {
	if c.args.Kind() == jsontree.Missing || c.args.Kind() == jsontree.Null {
		return nil, nil
	}
	v, err := c.args.Only(repeatArgument)
	if v.Kind() == jsontree.Missing && err == nil || c.definition(ctx).ownRepeat {
		return []byte(c.args.Raw()), nil
	}
	if err != nil {
		return nil, err
	}
	if c.listed.unanswered && !isID(v) && v.Text() != "" && v.Kind() != jsontree.Null {
		return nil, errNotSent // it may be the tool's own, and the key depends on that
	}
	c.repeatOf = v
	return mcpwire.Edit(c.args, func(e *jsontree.Edits) { e.Remove(v) }), nil
}

// pickTurn returns the place in the ring where this call belongs.
func (c *toolCall) pickTurn(ctx context.Context, key string) (int, *idempotency.Error) {
	var ring [turns]idempotency.RecordInfo
	var errs [turns]error
	var wg sync.WaitGroup
	for turn := range ring {
		wg.Go(func() {
			id := idempotency.RecordID(c.who.scope, turnKey(key, turn))
			ring[turn], errs[turn] = c.g.guard.Lookup(ctx, id)
			ring[turn].ID = id
		})
	}
	wg.Wait()

	next := func(turn int) int { return (turn + 1) % turns }
	isDone := func(turn int) bool { return ring[turn].State == idempotency.StateDone }
	asked := slices.IndexFunc(ring[:], func(info idempotency.RecordInfo) bool {
		return c.repeatable() && info.ID.String() == strings.TrimSpace(c.repeatOf.Text())
	})
	// A call runs only in the place after the one that it names, or its own retry
	// would go elsewhere. At any other it can only wait, or be replayed.
	at := func(turn int) (int, *idempotency.Error) {
		c.onlyWait = turn != next(asked)
		return turn, nil
	}

	latest := -1
	for turn, info := range ring {
		switch err := errs[turn]; {
		case errors.Is(err, idempotency.ErrRecordUnreadable),
			info.State == idempotency.StateRunning, info.State == idempotency.StateUnknown:
			return at(turn)
		case err != nil && !errors.Is(err, idempotency.ErrNotFound):
			return 0, storeFailed(ring[0].ID, err)
		case isDone(turn) && !isDone(next(turn)) && (latest < 0 || info.Time.After(ring[latest].Time)):
			latest = turn
		}
	}

	switch {
	case latest >= 0 && asked != latest:
		if again, refusal := c.weighRepeat(ctx, &ring[latest], latest); again || refusal != nil {
			// Never in the first place, where a look-up would find the first effect.
			return max(latest, 1), refusal
		}
		return at(latest) // a retry, of the first call or of a repeat
	case latest >= 0 && isDone(next(next(latest))):
		return 0, idempotency.NewError(idempotency.ErrIntentInvalid, ring[latest].ID,
			"This action has been repeated "+strconv.Itoa(turns-2)+" times in a row. Wait some minutes before the next.")
	}
	return at(next(asked))
}

// weighRepeat decides on a call that equals the one whose result is at this turn,
// and reports whether it is to run again.
func (c *toolCall) weighRepeat(ctx context.Context, last *idempotency.RecordInfo, turn int) (again bool, _ *idempotency.Error) {
	if !c.repeats.notesDelivery() || c.asksForRepeat() && c.repeats == RepeatsRun {
		return false, nil
	}
	result := resultAt(last.ID, last.Time)
	sent, err := c.g.answers.wasSent(ctx, result)
	if again = sent && c.repeats == RepeatsRun; again && turn > 0 {
		err = c.g.answers.drop(ctx, result)
	}
	if err != nil {
		return false, storeFailed(last.ID, err)
	}
	c.answeredBefore = sent
	return again, nil
}

// mustAsk reports whether a saved result is to be given as a question.
func (c *toolCall) mustAsk(ctx context.Context, out idempotency.Outcome) bool {
	if c.repeats == RepeatsAuto {
		return c.g.answers.isOutdated(&c.who, resultAt(out.ID, out.DoneAt)) && c.definition(ctx).setsState
	}
	return c.repeats == RepeatsAsk && c.answeredBefore
}

func storeFailed(id idempotency.ID, err error) *idempotency.Error {
	refusal := idempotency.NewError(idempotency.ErrStoreUnavailable, id, "The store is unavailable.")
	refusal.Err = err
	return refusal
}
