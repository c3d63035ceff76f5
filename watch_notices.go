package idempotency

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// This file tells of a round's findings, once for all the watchers of a store. A watcher
// takes the turn, reads each record again to see what is still news, tells, and only then
// notes that in the record. So a crash can repeat a notice, and cannot lose one.

const (
	// maxSingleNotices is how many notices of a round are not yet a burst.
	maxSingleNotices = 3

	maxNoticeWait = time.Hour

	// notingGrace is how long a watcher that is stopped goes on noting what it has told.
	notingGrace = 5 * time.Second
)

// noteOfNotice says that someone was told of an unreadable record, which cannot say so itself.
const noteOfNotice note = "told"

// A telling is one watcher's turn to tell.
type telling struct {
	*watcher
	findings map[attemptName]*finding

	mu    sync.Mutex
	taken map[attemptName]bool // the notices that Notify took
	wait  time.Duration        // the longest that it asked for
}

func (w *watcher) tell(ctx context.Context, findings []*finding) {
	if len(findings) == 0 {
		if box, _ := w.readOutbox(ctx); len(box.notices) == 0 {
			return
		}
	}
	endTurn, ours := w.takeTurn(ctx)
	if !ours {
		return
	}
	t := telling{watcher: w, findings: map[attemptName]*finding{}, taken: map[attemptName]bool{}}
	defer func() { endTurn(t.wait) }()

	notices := t.keepNews(ctx, findings)
	box, boxErr := w.readOutbox(ctx)
	for _, u := range box.notices {
		if t.findings[u.name()] == nil { // else its result was not saved after all, and has been found again
			notices = append(notices, u)
		}
	}
	slices.SortFunc(notices, func(a, b Unsettled) int { return a.Time.Compare(b.Time) })
	t.sendAll(ctx, notices)
	if boxErr == nil {
		t.putOffRefused(ctx, box)
	}
}

// keepNews returns the notices of the findings that no other watcher has told of meanwhile.
func (t *telling) keepNews(ctx context.Context, findings []*finding) (notices []Unsettled) {
	inWorkers(ctx, findings, func(n *finding) {
		var ok bool
		if n.record, ok = t.reread(ctx, n.watchCase); ok && isNews(n.unsettled.Finding, n.told) {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.findings[n.unsettled.name()], notices = n, append(notices, n.unsettled)
		}
	})
	return notices
}

func (t *telling) sendAll(ctx context.Context, notices []Unsettled) {
	notify, size := func(ctx context.Context, one []Unsettled) error { return t.cfg.Notify(ctx, one[0]) }, 1
	if t.cfg.NotifyBurst != nil && len(notices) > maxSingleNotices {
		notify, size = t.cfg.NotifyBurst, len(notices)
	}
	sending, stop := context.WithCancel(ctx)
	defer stop()
	inWorkers(sending, slices.Collect(slices.Chunk(notices, size)), func(message []Unsettled) {
		if e, ok := errors.AsType[*Error](t.send(ctx, message, notify)); ok && e.RetryAfter > 0 {
			stop()
			t.mu.Lock()
			defer t.mu.Unlock()
			t.wait = min(max(t.wait, e.RetryAfter), maxNoticeWait)
		}
	})
}

// send tells of the notices in one call, and then acts on their findings.
func (t *telling) send(ctx context.Context, message []Unsettled, notify func(context.Context, []Unsettled) error) error {
	copies := slices.Clone(message)
	for i := range copies {
		copies[i].Fields = maps.Clone(copies[i].Fields)
	}
	if err := callHook(ctx, func(ctx context.Context) error { return notify(ctx, copies) }); err != nil {
		t.log(ctx, slog.LevelWarn, "idempotency: a notice failed, and will be tried again", &message[0], err)
		return err
	}

	noting, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() {
		sleep(noting, notingGrace)
		stop()
	})()
	inWorkers(noting, message, func(u Unsettled) {
		if n := t.findings[u.name()]; n != nil {
			t.noteTold(ctx, &n.record, u.Finding)
			t.actOn(ctx, n)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.taken[u.name()] = true
	})
	return nil
}

// noteTold keeps other instances, and this one after a restart, from telling the same again.
// If it fails they do, which harms nothing.
func (w *watcher) noteTold(ctx context.Context, seen *foundRecord, finding Effect) {
	switch {
	case finding == EffectDone: // the result is saved next
	case seen.state == StateUnreadable:
		_ = w.g.store.finish(ctx, noteOfNotice.write(seen.ID, seen.Owner, w.g.cfg.UnknownTTL))
	default:
		rec := seen.record
		rec.told = notice{finding: finding, interrupted: seen.state == StateInterrupted}
		_ = w.g.store.replace(ctx, seen.Record, Write{ID: seen.ID, Owner: seen.Owner, Data: rec.appendTo(nil), TTL: keepExpiry}, false)
	}
}

// putOffRefused saves the found results whose notices have failed twice, or must wait. No
// listing shows a saved result, so their notices go to the outbox first.
func (t *telling) putOffRefused(ctx context.Context, box outbox) {
	kept := slices.DeleteFunc(slices.Clone(box.notices), func(u Unsettled) bool { return t.taken[u.name()] })
	inBox := map[attemptName]bool{}
	for _, u := range kept {
		inBox[u.name()] = true
	}
	var toSave []*finding
	for name, n := range t.findings {
		if n.unsettled.Finding != EffectDone || t.taken[name] || ctx.Err() != nil {
			continue
		}
		if n.refused || t.wait > 0 {
			if toSave = append(toSave, n); !inBox[name] {
				kept = append(kept, n.unsettled)
			}
		}
		n.refused = true
	}
	if len(toSave) == 0 && len(kept) == len(box.notices) {
		return
	}
	if err := t.writeOutbox(ctx, box, kept); err != nil {
		t.warn(ctx, "idempotency: the watcher could not keep its notices for later", err)
		return
	}
	inWorkers(ctx, toSave, func(n *finding) { t.actOn(ctx, n) })
}
