package idemmcp

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
)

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

func (g *Guard) repeatable(tool string) bool {
	return !g.cfg.NoRepeat && g.cfg.Tools[tool].Intent == nil
}

func (c *toolCall) repeatable() bool {
	return c.g.repeatable(c.name) && !c.explicit && (c.listed == nil || !c.listed.ownRepeat)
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
	return edit(c.args, func(e *jsontree.Edits) { e.Remove(v) }), nil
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
		return info.ID.String() == strings.TrimSpace(c.repeatOf.Text())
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
			refusal := idempotency.NewError(idempotency.ErrStoreUnavailable, ring[0].ID, "The store is unavailable.")
			refusal.Err = err
			return 0, refusal
		case isDone(turn) && !isDone(next(turn)) && (latest < 0 || info.Time.After(ring[latest].Time)):
			latest = turn
		}
	}

	switch {
	case latest >= 0 && asked != latest:
		return at(latest) // a retry, of the first call or of a repeat
	case latest >= 0 && isDone(next(next(latest))):
		return 0, idempotency.NewError(idempotency.ErrIntentInvalid, ring[latest].ID,
			"This action has been repeated "+strconv.Itoa(turns-2)+" times in a row. Wait some minutes before the next.")
	}
	return at(next(asked))
}
