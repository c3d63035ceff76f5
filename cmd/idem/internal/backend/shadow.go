package backend

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// startPatience is how long a journal that does not answer can delay the start.
	startPatience = 2 * time.Second
	reopenPause   = time.Second
)

// An outage is a failure to open that may pass by itself, unlike a mistake in a flag.
type outage struct{ error }

func (o outage) Unwrap() error { return o.error }

// openForShadow returns a backend for a server that guards nothing, and so must serve
// whatever becomes of its store and its journal. Only a mistake in opts is an error.
func openForShadow(ctx context.Context, opts Options) (*Backend, error) {
	b := &Backend{opts: opts, StoreName: Redact(opts.Store), JournalName: Redact(opts.journalPlace())}
	if err := b.loadKeyring(); err != nil {
		return nil, err
	}
	j := &lateJournal{tried: make(chan struct{})}
	b.Journal, b.Store = j, idempotency.NewMemoryStore(idempotency.MemoryConfig{}) // a guard must have a store

	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var opening sync.WaitGroup
	opening.Go(func() { j.keepOpening(ctx, opts) })
	b.closers = append(b.closers, func() error {
		cancel()
		opening.Wait()
		if opened, _ := j.state(); opened != nil {
			return opened.Close()
		}
		return nil
	})
	select {
	case <-j.tried:
		if _, err := j.state(); err != nil && !isOutage(err) {
			return nil, errors.Join(err, b.Close())
		}
	case <-time.After(startPatience):
	}
	return b, nil
}

func isOutage(err error) bool { return errors.As(err, new(outage)) }

// A lateJournal turns entries away until its journal has opened. From then on that one
// recovers by itself.
type lateJournal struct {
	tried chan struct{} // closed once the first try has ended

	mu     sync.Mutex
	opened *Backend
	err    error // of the last try
}

func (j *lateJournal) state() (*Backend, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.opened, j.err
}

func (j *lateJournal) try(ctx context.Context, opts Options) error {
	opened, err := openNow(ctx, opts)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.opened, j.err = opened, err
	return err
}

func (j *lateJournal) keepOpening(ctx context.Context, opts Options) {
	err := j.try(ctx, opts)
	if isOutage(err) && ctx.Err() == nil {
		opts.Logger.LogAttrs(ctx, slog.LevelError, "the journal cannot be opened: writes pass, and their entries are dropped until it can",
			slog.String("error", Scrub(err.Error(), []string{opts.Store, opts.Journal})))
	}
	close(j.tried)
	for isOutage(err) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(reopenPause):
		}
		if err = j.try(ctx, opts); err == nil {
			opts.Logger.LogAttrs(ctx, slog.LevelInfo, "the journal is open")
		}
	}
}

// errNotOpen leaves the cause out, as that may hold a password.
var errNotOpen = errors.New("the journal could not be opened yet")

func (j *lateJournal) journal(ctx context.Context) (idempotency.Journal, error) {
	select {
	case <-j.tried:
	case <-ctx.Done():
	}
	if opened, _ := j.state(); opened != nil {
		return opened.Journal, nil
	}
	return nil, errNotOpen
}

func (j *lateJournal) Append(ctx context.Context, e idempotency.Entry) error {
	journal, err := j.journal(ctx)
	if err != nil {
		return err
	}
	return journal.Append(ctx, e)
}

func (j *lateJournal) Search(ctx context.Context, q idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	journal, err := j.journal(ctx)
	if err != nil {
		return func(yield func(idempotency.Entry, error) bool) { yield(idempotency.Entry{}, err) }
	}
	return journal.Search(ctx, q)
}
