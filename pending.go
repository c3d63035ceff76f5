package idempotency

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

const (
	// Each lane of pending writes has its own budget, so that the withdrawals of
	// requests refused during an outage cannot crowd out results.
	maxPendingResultBytes = 256 << 20
	maxPendingOtherBytes  = 32 << 20
	writeOverheadBytes    = 256

	writesPerLaneAndRound = 32

	// largeResultBytes is the size from which a store that is up may fail a save for its size alone.
	largeResultBytes = 64 << 10
)

type writeKind uint8

const (
	writeResult     writeKind = iota
	writeGiveUp               // mark the outcome unknown
	writeLapse                // end the lease of a take-over that may have been granted
	writeRelease              // free the key
	writeWithdrawal           // free the key, also if the claim arrives only later
	writeEntry                // end the attempt in the journal
)

// A lastWrite is an attempt's last write, which must land sooner or later.
type lastWrite struct {
	kind writeKind
	Write
	entry *Entry // for writeEntry
	found bool   // the result is a look-up's or an operator's
	stub  bool   // it stands in for a result that could not be kept
	added time.Time
}

func (w *lastWrite) cost() int {
	n := writeOverheadBytes + len(w.Data)
	if w.entry != nil {
		n += writeOverheadBytes + len(w.entry.Operation)
		for name, value := range w.entry.Fields {
			n += len(name) + len(value)
		}
	}
	return n
}

// ranOnly returns the write that keeps of a result only that the work ran.
func (w *lastWrite) ranOnly() lastWrite {
	stub := *w
	rec, _ := decodeRecord(w.Data, true) // it is our own
	rec.flags, rec.meta, rec.body = rec.flags|flagNotKept, nil, nil
	stub.Data, stub.stub = rec.appendTo(nil), true
	return stub
}

type claimKey struct {
	id    ID
	owner Owner
}

// write tries w once. Unless the store gives a final answer, it is retried in the background.
func (g *Guard) write(ctx context.Context, w lastWrite) error {
	err := g.apply(ctx, w)
	if isFinal(err) {
		return err
	}
	g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: a write to the store failed and will be retried",
		slog.String("id", w.ID.String()), slog.Any("error", err))
	if w.kind != writeResult {
		g.pending.add(w)
		return err
	}
	// While there is no room among the pending ones, the result stays with its caller.
	pause := timing.Pause{First: 10 * time.Millisecond, Max: time.Second}
	for began := time.Now(); !isFinal(err) && !g.pending.insert(w); err = g.apply(ctx, w) {
		if time.Since(began) > g.cfg.Lease {
			g.logNotKept(ctx, w.ID, err)
			g.pending.add(w.ranOnly())
			break
		}
		time.Sleep(pause.Next())
	}
	return err
}

func (g *Guard) logNotKept(ctx context.Context, id ID, err error) {
	g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a result could not be kept; retries will only learn that it ran",
		slog.String("id", id.String()), slog.Any("error", err))
}

func isFinal(err error) bool {
	return err == nil || errors.Is(err, ErrNotOwner) || errors.Is(err, ErrRecordUnreadable)
}

func (g *Guard) apply(ctx context.Context, w lastWrite) error {
	defer g.waiters.wake(w.ID, w.Owner)
	switch w.kind {
	case writeResult:
		if w.found {
			return g.saveFinding(ctx, w.Write)
		}
		return g.save(ctx, w.Write)
	case writeEntry:
		return g.journal(ctx, *w.entry)
	case writeGiveUp:
		err := g.store.renew(ctx, w.Write)
		if errors.Is(err, ErrNotOwner) {
			_, _, err = g.claimAgain(ctx, w.Write) // in case the store lost the record
		}
		return err
	case writeLapse:
		return g.store.renew(ctx, w.Write)
	case writeWithdrawal:
		return g.withdraw(ctx, w.Write)
	default:
		return g.store.release(ctx, w.ID, w.Owner)
	}
}

// pendingWrites retries writes until they land or expire. Its goroutine runs only
// while there are some.
type pendingWrites struct {
	g    *Guard
	size atomic.Int64

	mu       sync.Mutex
	lanes    [3]lane // results, other writes to the store, and entries
	draining bool
}

type lane struct {
	writes map[claimKey]*lastWrite
	bytes  int
}

func (p *pendingWrites) count() int64 { return p.size.Load() }

func (p *pendingWrites) laneOf(w *lastWrite) (l *lane, budget int) {
	switch {
	case w.stub:
	case w.kind == writeResult:
		return &p.lanes[0], maxPendingResultBytes
	case w.kind == writeEntry:
		return &p.lanes[2], maxPendingOtherBytes
	}
	return &p.lanes[1], maxPendingOtherBytes
}

func (p *pendingWrites) add(w lastWrite) {
	if !p.insert(w) {
		p.g.cfg.logger().LogAttrs(context.Background(), slog.LevelError,
			"idempotency: too many writes are pending; this key's outcome may turn unknown",
			slog.String("id", w.ID.String()))
	}
}

func (p *pendingWrites) insert(w lastWrite) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	l, budget := p.laneOf(&w)
	key, cost := claimKey{w.ID, w.Owner}, w.cost()
	if l.writes[key] != nil {
		return true
	}
	if l.bytes+cost > budget {
		return false
	}
	if l.writes == nil {
		l.writes = make(map[claimKey]*lastWrite)
	}
	w.Data, w.added = bytes.Clone(w.Data), time.Now()
	l.writes[key] = &w
	l.bytes += cost
	p.g.observePending(p.size.Add(1))
	if !p.draining {
		p.draining = true
		go p.drain()
	}
	return true
}

func (p *pendingWrites) find(id ID, owner Owner) *lastWrite {
	key := claimKey{id, owner}
	if p.count() == 0 {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if w := p.lanes[0].writes[key]; w != nil {
		return w
	}
	return p.lanes[1].writes[key]
}

// try applies w, and drops it if there is no point in trying again.
func (p *pendingWrites) try(ctx context.Context, w *lastWrite) error {
	err := p.g.apply(ctx, *w)
	if !isFinal(err) && p.isTooLarge(ctx, w, err) && p.g.apply(ctx, w.ranOnly()) == nil {
		p.g.logNotKept(ctx, w.ID, err)
		err = nil
	}
	// The claim that w concludes blocks its key at least this long.
	if !isFinal(err) && time.Since(w.added) < max(w.TTL, p.g.cfg.UnknownTTL) {
		return err
	}
	if p.remove(w) && w.kind == writeResult && errors.Is(err, ErrNotOwner) {
		p.g.logOvertaken(ctx, w.ID)
	}
	return nil
}

// isTooLarge reports whether a result has been failing for as long as a lease lasts, and
// is refused for lack of room or fails again while the store is up.
func (p *pendingWrites) isTooLarge(ctx context.Context, w *lastWrite, err error) bool {
	if w.kind != writeResult || w.stub || time.Since(w.added) < p.g.cfg.Lease {
		return false
	}
	isUp := func() bool {
		_, err := p.g.store.get(ctx, w.ID)
		return err == nil || errors.Is(err, ErrNotFound)
	}
	return errors.Is(err, ErrStoreFull) || len(w.Data) > largeResultBytes && isUp() && !isFinal(p.g.apply(ctx, *w)) && isUp()
}

func (p *pendingWrites) remove(w *lastWrite) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	l, _ := p.laneOf(w)
	key := claimKey{w.ID, w.Owner}
	if l.writes[key] != w {
		return false
	}
	delete(l.writes, key)
	l.bytes -= w.cost()
	if len(l.writes) == 0 {
		l.writes = nil
	}
	p.g.observePending(p.size.Add(-1))
	return true
}

func (p *pendingWrites) drain() {
	pause := timing.Pause{First: 10 * time.Millisecond, Max: 250 * time.Millisecond}
	for round := p.nextRound(); round != nil; round = p.nextRound() {
		var landed atomic.Bool
		var wg sync.WaitGroup
		for _, w := range round {
			wg.Go(func() {
				if p.try(context.Background(), w) == nil {
					landed.Store(true)
				}
			})
		}
		wg.Wait()
		if landed.Load() {
			pause.Reset()
			continue
		}
		time.Sleep(pause.Next())
	}
}

// nextRound picks writes in a map's random order, so that some which always fail
// cannot hold up the others. With none left, it ends the draining.
func (p *pendingWrites) nextRound() (round []*lastWrite) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.lanes {
		full := len(round) + writesPerLaneAndRound
		for _, w := range l.writes {
			if round = append(round, w); len(round) == full {
				break
			}
		}
	}
	p.draining = round != nil
	return round
}
