package idemmcp

import (
	"context"
	"errors"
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
	return c.g.repeatable(c.name) && (c.listed == nil || !c.listed.hasArgument(repeatArgument))
}

func (c *toolCall) asksForRepeat() bool {
	_, err := idempotency.ParseID(strings.TrimSpace(c.repeatOf.Text()))
	return err == nil && c.repeatable()
}

// takeRepeatOf returns the arguments without repeat_of, unless that is the tool's
// own. It is taken out even where repeats are off, or it would make a new key.
func (c *toolCall) takeRepeatOf(ctx context.Context) ([]byte, error) {
	if c.args.Kind() == jsontree.Missing || c.args.Kind() == jsontree.Null {
		return nil, nil
	}
	v, err := c.args.Only(repeatArgument)
	if v.Kind() == jsontree.Missing && err == nil || c.definition(ctx).hasArgument(repeatArgument) {
		return []byte(c.args.Raw()), nil
	}
	if err != nil {
		return nil, err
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
	asked, latest := -1, -1
	for turn, info := range ring {
		switch err := errs[turn]; {
		case errors.Is(err, idempotency.ErrRecordUnreadable),
			info.State == idempotency.StateRunning, info.State == idempotency.StateUnknown:
			return turn, nil
		case err != nil && !errors.Is(err, idempotency.ErrNotFound):
			refusal := idempotency.NewError(idempotency.ErrStoreUnavailable, ring[0].ID, "The store is unavailable.")
			refusal.Err = err
			return 0, refusal
		}
		if info.ID.String() == strings.TrimSpace(c.repeatOf.Text()) {
			asked = turn
		}
		if isDone(turn) && !isDone(next(turn)) && (latest < 0 || info.Time.After(ring[latest].Time)) {
			latest = turn
		}
	}

	switch {
	case latest < 0:
		return next(asked), nil // nothing to repeat any more, or a first call
	case asked != latest:
		return latest, nil // a retry, of the first call or of a repeat
	case isDone(next(next(latest))):
		return 0, idempotency.NewError(idempotency.ErrIntentInvalid, ring[latest].ID,
			"This action has been repeated "+strconv.Itoa(turns-2)+" times in a row. Wait some minutes before the next.")
	}
	return next(latest), nil
}
