package sim

import (
	"context"
	"time"

	"github.com/idempotency/idempotency"
)

const watchEvery = 2 * time.Second

// A watchTruth is what the watchers of a history have said and heard.
type watchTruth struct {
	tried, told map[notice]bool
	found       map[idempotency.ID]string // the attempt for which a look-up last found a result
	owed        []*actor                  // whose attempts were said not to have happened
}

type notice struct {
	id      idempotency.ID
	attempt string
	finding idempotency.Effect
}

// watch runs a watcher for a time, or until its process dies. The first try of each notice fails.
func (w *world) watch(a *actor, d time.Duration) {
	ctx, cancel := context.WithTimeout(a.in(a.process.life), d)
	defer cancel()
	cfg := idempotency.WatchConfig{
		Every: watchEvery, Notify: w.notify, Reconcile: map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error){},
	}
	for _, operation := range []string{"POST /pay", "pay", "0A", "0B", "1A", "1B"} { // the third stage has no look-up
		cfg.Reconcile[operation] = w.lookUpForWatcher
	}
	if err := a.process.guard.Watch(ctx, cfg); err != nil {
		panic(err)
	}
}

// lookUpForWatcher clears no run: work that starts again on its word is a violation.
func (w *world) lookUpForWatcher(ctx context.Context, u idempotency.Unsettled) (found *idempotency.Response, err error) {
	watcher := actorOf(ctx)
	w.locked(func() {
		var doer *actor
		switch owner := w.owners[u.Attempt]; {
		case owner.task != nil:
			doer, err = owner.task.doer, idempotency.ErrDidNotHappen
		case owner.truth != nil:
			err = errInjected
		case len(owner.key.ledger) == 0:
			err = idempotency.ErrDidNotHappen
		default:
			doer, err = watcher.findsEffectOf(owner), errInjected
		}
		if doer != nil {
			found, err, w.found[u.ID] = successOf(doer.name), nil, u.Attempt
		}
	})
	time.Sleep(watcher.before / 3)
	return found, err
}

func (w *world) notify(ctx context.Context, u idempotency.Unsettled) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, owner := notice{u.ID, u.Attempt, u.Finding}, w.owners[u.Attempt]
	if u.Finding == idempotency.EffectNone {
		w.owed = append(w.owed, owner)
	}
	if !w.tried[n] {
		w.tried[n] = true
		return errInjected
	}
	w.told[n] = true
	if owner == nil {
		return nil // it is the record of a loss
	}
	w.tracef("%s: tells of %s's record: %v", actorOf(ctx).name, owner.name, u.Finding)
	switch u.Finding {
	case idempotency.EffectNone:
		w.reached[toldOwed]++
	case idempotency.EffectDone:
		if w.found[u.ID] == "" {
			w.violate(falseFinding, "no look-up found %s's result", owner.name)
		}
		w.reached[toldFound]++
	default:
		w.reached[toldUnknown]++
	}
	return nil
}

// checkWatcherSave judges a result that a watcher is about to write. The caller holds mu.
func (w *world) checkWatcherSave(a *actor, id idempotency.ID) {
	if w.found[id] == "" {
		return // a note
	}
	for n := range w.told {
		if n.id == id && n.finding == idempotency.EffectDone {
			return
		}
	}
	w.violate(noticeLost, "%s saves %s's result, and nobody has been told", a.name, w.owners[w.found[id]].name)
}

// checkNotices runs one more watcher on the healed store. Someone must then know of every unknown outcome.
func (w *world) checkNotices(inspector *process) {
	w.watch(&actor{move: move{name: "last-watcher", kind: moveWatcher}, process: inspector}, watchEvery*3/2)
	for info, err := range inspector.guard.List(context.Background(), idempotency.StateUnknown, idempotency.StateInterrupted) {
		w.locked(func() {
			told := func(finding idempotency.Effect) bool { return w.told[notice{info.ID, info.Attempt, finding}] }
			if err != nil || !told(idempotency.EffectNone) && !told(idempotency.EffectUnknown) {
				w.violate(noticeLost, "%s is %s: %v", info.Operation, info.State, err)
			}
		})
	}
	w.locked(func() {
		for _, a := range w.owed {
			if a.worker().landed {
				w.violate(falseFinding, "%s took effect", a.name)
			}
		}
	})
}
