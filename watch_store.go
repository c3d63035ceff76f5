package idempotency

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"time"
)

// The watchers of a store share two records. Both are done, so that nothing lists them,
// and both are a stored format.
//
//   - The turn exists while one watcher tells, or while Notify has asked for a wait.
//   - The outbox has the notices that are still owed of results that have been saved.
//     Only the watcher that has the turn writes it.

const (
	frontWatch = "watch"

	// A turn is renewed while it is used. It outlasts a watcher that was killed by three
	// pauses between rounds, within these bounds.
	minTurn, maxTurn = 3 * time.Second, 30 * time.Second

	maxOutboxBytes = 256 << 10
)

var (
	turnID   = hashID(frontWatch, "turn", "")
	outboxID = hashID(frontWatch, "outbox", "")
)

// put writes a shared record in place of old, or creates it if old is the zero Record. It goes
// around the guard's memory of its writes, which would put back a mark if the store lost it.
func (w *watcher) put(ctx context.Context, old Record, id ID, owner Owner, body []byte, ttl time.Duration) error {
	rec, s := doneRecord(frontWatch, identity{}, Result{Body: body}, ttl), &w.g.store
	write := w.g.cfg.Keyring.sealed(Write{ID: id, Owner: owner, Data: rec.appendTo(nil), TTL: ttl})
	if !old.Done {
		return s.do(ctx, "finish", func(ctx context.Context) error { return s.store.Finish(ctx, write) })
	}
	return s.do(ctx, "replace", func(ctx context.Context) error { return s.store.Replace(ctx, old, write, true) })
}

// takeTurn reports whether this watcher may tell. It may if the store fails, since a notice
// had better come twice than never. end gives the turn up, after a wait if that is not zero.
func (w *watcher) takeTurn(ctx context.Context) (end func(wait time.Duration), ours bool) {
	owner, term := newOwner(time.Now()), min(max(3*w.cfg.Every, minTurn), maxTurn)
	if errors.Is(w.put(ctx, Record{}, turnID, owner, nil, term), ErrNotOwner) {
		return nil, false
	}
	extend := func(d time.Duration) {
		if held, err := w.g.store.get(ctx, turnID); errors.Is(err, ErrNotFound) || err == nil && held.Owner == owner {
			_ = w.put(ctx, held, turnID, owner, nil, d) // or else another watcher may tell too
		}
	}
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for sleep(renewing, term/3) {
			extend(term)
		}
	}()
	return func(wait time.Duration) {
		stop()
		if <-stopped; wait > 0 {
			extend(wait)
		} else {
			_ = w.g.store.forget(ctx, turnID, owner) // or else it expires
		}
	}, true
}

type outbox struct {
	held    Record // the zero Record if there is none
	notices []Unsettled
}

// An owedNotice is the stored form of a notice in the outbox. A tool's arguments and a
// failure's text are left out, as they go when the result is saved.
type owedNotice struct {
	Entry
	State     State  `json:"state"`
	Key       string `json:"key,omitempty"`
	API       string `json:"api,omitempty"`
	WorkScope string `json:"work_scope,omitempty"`
}

func owed(u Unsettled) owedNotice {
	e := Entry{Time: u.Time, ID: u.ID, Attempt: u.Attempt, Scope: u.scope, Front: u.Front, Operation: u.Operation, Fields: u.Fields, StepOf: u.StepOf, Step: u.Step}
	if u.journaled {
		e.Verdict = VerdictStarted
	}
	return owedNotice{e, u.State, u.Work.Key, u.Work.API, u.Work.Scope}
}

func (n owedNotice) unsettled() Unsettled {
	info := RecordInfo{
		ID: n.ID, State: n.State, Front: n.Front, Time: n.Time, Attempt: n.Attempt, Operation: n.Operation,
		Work: Work{Scope: n.WorkScope, Key: n.Key, API: n.API}, StepOf: n.StepOf, Step: n.Step,
	}
	return Unsettled{RecordInfo: info, Fields: n.Fields, Finding: EffectDone, journaled: n.Verdict != "", scope: n.Scope}
}

// readOutbox takes an outbox that it cannot read, as when its sealing key is gone, for an empty one.
func (w *watcher) readOutbox(ctx context.Context) (box outbox, err error) {
	if box.held, err = w.g.store.get(ctx, outboxID); errors.Is(err, ErrNotFound) {
		return outbox{}, nil
	} else if err != nil {
		return outbox{}, err
	}
	var stored []owedNotice
	if rec, err := decodeRecord(w.g.cfg.Keyring.opened(outboxID, box.held.Data), true); err == nil && json.Unmarshal(rec.body, &stored) == nil {
		for _, n := range stored {
			box.notices = append(box.notices, n.unsettled())
		}
	}
	return box, nil
}

// writeOutbox replaces box with as many of the notices as fit, and logs the others.
func (w *watcher) writeOutbox(ctx context.Context, box outbox, notices []Unsettled) error {
	if len(notices) == 0 {
		return w.g.store.forget(ctx, outboxID, box.held.Owner)
	}
	var stored []json.RawMessage
	room := maxOutboxBytes
	for _, u := range notices {
		text, err := json.Marshal(owed(u))
		if err != nil {
			return err
		}
		if room -= len(text) + 1; room > 0 {
			stored = append(stored, text)
		} else {
			w.log(ctx, slog.LevelError, "idempotency: a found result's notice is dropped, as too many are waiting", &u, nil)
		}
	}
	body, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	return w.put(ctx, box.held, outboxID, newOwner(time.Now()), body, w.g.cfg.UnknownTTL)
}
