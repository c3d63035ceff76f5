package idempotency

import (
	"context"
	"slices"
	"time"
)

// readJournal fills in what their attempts' entries say, for the cases that a look-up or a notice is due for.
func (w *watcher) readJournal(ctx context.Context, cases []*watchCase) {
	cases = slices.DeleteFunc(slices.Clone(cases), func(c *watchCase) bool {
		u := &c.unsettled
		needed := w.cfg.Notify != nil && c.told == 0 || c.isDue() && w.hookFor(u.Operation) != nil
		return !needed || u.journaled || u.State == StateUnreadable
	})
	if w.g.cfg.Journal == nil || len(cases) == 0 {
		return
	}
	// A file has no index, so a search for one record costs as much as one for all.
	if _, isFile := w.g.cfg.Journal.(*FileJournal); isFile {
		w.searchJournal(ctx, cases...)
		return
	}
	// A journal that hangs would hold every notice back, so one timeout ends the searches.
	searching, stop := context.WithCancel(ctx)
	defer stop()
	inWorkers(searching, cases, func(c *watchCase) {
		ctx, cancel := context.WithTimeout(ctx, watchHookTimeout)
		defer cancel()
		if w.searchJournal(ctx, c); ctx.Err() != nil {
			stop()
		}
	})
}

// searchJournal looks for the entries of the cases in one search.
func (w *watcher) searchJournal(ctx context.Context, cases ...*watchCase) {
	first := slices.MinFunc(cases, func(a, b *watchCase) int { return a.unsettled.Time.Compare(b.unsettled.Time) })
	q := Query{Since: first.unsettled.Time.Add(-time.Minute)}
	if len(cases) == 1 {
		q.ID = first.unsettled.ID
	}
	missing := map[attemptName]*watchCase{}
	for _, c := range cases {
		missing[c.unsettled.name()], c.journalErr = c, nil
	}
	for e, err := range w.g.cfg.Journal.Search(ctx, q) {
		if err != nil {
			for _, c := range missing {
				c.journalErr = err
			}
			return
		}
		name := attemptName{e.ID, e.Attempt}
		if c := missing[name]; c != nil {
			c.unsettled.Fields, c.unsettled.scope, c.unsettled.journaled = e.Fields, e.Scope, true
			if delete(missing, name); len(missing) == 0 {
				return
			}
		}
	}
}
