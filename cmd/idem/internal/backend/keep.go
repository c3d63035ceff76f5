package backend

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency"
)

// keepJournal prunes the journal now and then, until the backend is closed.
func (b *Backend) keepJournal(ctx context.Context) error {
	journal, ok := b.Journal.(idempotency.JournalPruner)
	if !ok {
		return errors.New("--journal-keep needs a journal that can be pruned")
	}
	every := min(b.opts.JournalKeep/24, 24*time.Hour)
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	b.closers = append(b.closers, func() error { cancel(); <-done; return nil })
	go func() {
		defer close(done)
		for ctx.Err() == nil {
			// Processes that share a journal round to the same time, so only the first has work.
			before := time.Now().Add(-b.opts.JournalKeep).Truncate(every)
			if err := journal.Prune(ctx, before); err != nil && ctx.Err() == nil {
				b.opts.Logger.LogAttrs(ctx, slog.LevelError, "the journal could not be pruned", slog.Any("error", err))
			}
			select {
			case <-ctx.Done():
			case <-time.After(min(every, time.Hour)):
			}
		}
	}()
	return nil
}
