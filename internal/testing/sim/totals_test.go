package sim

import "fmt"

// totals are the size of a run. An intent is a key that was called in a history, however often.
type totals struct {
	histories, intents            int
	contended, withSteps, faulted int // of the intents
	calls, storeFaults, crashes   int
}

func (w *world) count() totals {
	t := totals{histories: 1, storeFaults: len(w.faults), crashes: len(w.crashed)}
	note := func(k *keyTruth) {
		t.intents++
		t.calls += len(k.calls)
		if k.faulted {
			t.faulted++
		}
	}
	for _, k := range w.keys {
		if len(k.calls) > 0 {
			note(k)
			t.contended++
		}
	}
	for _, o := range w.orders {
		if note(&o.keyTruth); o.resume > 0 {
			t.contended++
			t.withSteps++
		}
	}
	return t
}

func (t *totals) add(u totals) {
	*t = totals{
		t.histories + u.histories, t.intents + u.intents,
		t.contended + u.contended, t.withSteps + u.withSteps, t.faulted + u.faulted,
		t.calls + u.calls, t.storeFaults + u.storeFaults, t.crashes + u.crashes,
	}
}

func (t totals) String() string {
	return fmt.Sprintf("%d histories, %d intents (%d contended, %d with steps, %d met a fault of the store), %d calls, %d faults of the store, %d crashes",
		t.histories, t.intents, t.contended, t.withSteps, t.faulted, t.calls, t.storeFaults, t.crashes)
}
