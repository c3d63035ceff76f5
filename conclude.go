package idempotency

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
)

// Conclude ends an attempt whose work has outlived the process that called [Guard.Run] for it, as when
// the work runs in another program. It does with res what Run would have done: it saves it,
// frees the key or marks the outcome unknown. If the record has a result already, that stands.
//
// call is the one that Run was given, and id and attemptID are from [IDFromContext] and
// [AttemptFromContext]. Only the work itself may speak this way: an operator uses [Guard.ResolveHappened].
func (g *Guard) Conclude(ctx context.Context, call Call, id ID, attemptID string, res Result) (Outcome, error) {
	owner, err := hex.DecodeString(attemptID)
	switch {
	case err != nil || len(owner) != len(Owner{}):
		return Outcome{}, fmt.Errorf("idempotency: %.64q is not an attempt", attemptID)
	case call.Transactional || call.Resume > 0:
		return Outcome{}, errors.New("idempotency: a transactional or resumable call cannot be concluded late: retry it")
	}
	if err := g.checkCall(&call); err != nil {
		return Outcome{}, err
	}
	a := attempt{g: g, call: call}
	return a.concludeLate(ctx, id, Owner(owner), res), nil
}

func (a *attempt) concludeLate(ctx context.Context, id ID, owner Owner, res Result) Outcome {
	a.open()
	defer a.close()
	a.setID(id)
	a.owner, a.claimSent, a.startJournaled = owner, a.arrived, true

	// If the store is away, the write below is retried in the background.
	if f, err := a.g.read(ctx, id, false); err == nil && f.Owner == owner {
		if f.Done {
			return Outcome{Result: res, Verdict: VerdictRan, ID: id, DoneAt: f.time}
		}
		a.claimSent = f.time
	}
	// Declared, or a Timeout that has passed would turn "nothing happened" into unknown.
	Declare(a.hold(ctx), res.Effect)
	ans := a.conclude(ctx, res)
	ans.ID = id
	a.report(ctx, &ans)
	return ans.Outcome
}
