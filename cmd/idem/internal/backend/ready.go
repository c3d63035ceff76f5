package backend

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	recordProbeBytes = 4 << 10 // more than a claim takes
	diskProbeBytes   = 64 << 10
	probeTTL         = 10 * time.Second
)

// Ready reports whether a new write could run: the disks have room, the store takes
// a record, and the journal has taken an entry since it last turned a write away.
// It needs no traffic to recover, and leaves no record or entry of its own.
func (b *Backend) Ready(ctx context.Context) error {
	if b.opts.OnlyShadow {
		return nil // every write passes
	}
	for _, dir := range b.dirs {
		// A directory may be closed to new files while ours can still grow.
		if err := probeDisk(dir); errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			return fmt.Errorf("the disk is full: %w", err)
		}
	}
	if err := b.probeStore(ctx); err != nil {
		return fmt.Errorf("the store takes no record: %w", err)
	}
	// The probe is the entry of the last refusal, which the journal is owed anyway.
	if e := b.refused.Load(); e != nil {
		if err := b.Journal.Append(ctx, *e); err != nil {
			return fmt.Errorf("the journal takes no entry: %w", err)
		}
		b.refused.CompareAndSwap(e, nil)
	}
	return nil
}

func probeDisk(dir string) error {
	f, err := os.CreateTemp(dir, ".idem-ready-")
	if err != nil {
		return err
	}
	data := make([]byte, diskProbeBytes)
	rand.Read(data) // a file system may compress zeros away
	_, err = f.Write(data)
	return errors.Join(err, f.Close(), os.Remove(f.Name()))
}

func (b *Backend) probeStore(ctx context.Context) error {
	w := idempotency.Write{Owner: idempotency.Owner{1}, Data: make([]byte, recordProbeBytes), Lease: probeTTL, TTL: probeTTL}
	rand.Read(w.ID[:])
	// When full, memory and Redis refuse only claims. Elsewhere a result serves, which no list shows.
	if !isSQL(b.opts.Store) {
		if _, _, err := b.Store.Claim(ctx, w); err != nil {
			return err
		}
		return b.Store.Release(ctx, w.ID, w.Owner)
	}
	if err := b.Store.Finish(ctx, w); err != nil {
		return err
	}
	return b.Store.Forget(ctx, w.ID, w.Owner)
}

// Watch returns the observer through which [Backend.Ready] learns that the journal
// fails. It passes everything on to next.
func (b *Backend) Watch(next idempotency.Observer) idempotency.Observer {
	return watcher{next, &b.refused}
}

type watcher struct {
	idempotency.Observer
	refused *atomic.Pointer[idempotency.Entry]
}

func (w watcher) Attempt(ctx context.Context, e idempotency.Entry) {
	if e.Verdict == "journal_unavailable" {
		w.refused.Store(new(e))
	}
	w.Observer.Attempt(ctx, e)
}

// Unsettled keeps the wrapper from hiding that the next observer has gauges.
func (w watcher) Unsettled(count int, oldest time.Duration) {
	if next, ok := w.Observer.(idempotency.WatchObserver); ok {
		next.Unsettled(count, oldest)
	}
}
