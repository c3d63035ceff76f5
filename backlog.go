package idempotency

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Each lane of the backlog has its own budget, so that the withdrawals of
	// requests refused during an outage cannot crowd out results.
	maxPendingResultBytes = 256 << 20
	maxPendingOtherBytes  = 32 << 20
	jobOverheadBytes      = 256

	jobsPerLaneAndRound = 32
	maxBacklogPause     = 250 * time.Millisecond
)

type jobKind uint8

const (
	jobSave     jobKind = iota
	jobGiveUp           // mark the outcome unknown
	jobRelease          // free the key
	jobWithdraw         // free the key, also if the claim arrives only later
)

// A job is an attempt's last write, which must land sooner or later.
type job struct {
	kind jobKind
	Write
	expires time.Time
}

type claimKey struct {
	id    ID
	owner Owner
}

func withdrawal(id ID, owner Owner, ttl time.Duration) job {
	// The note must outlive a claim that is applied after it.
	return job{kind: jobWithdraw, Write: Write{ID: id, Owner: owner, TTL: ttl + time.Hour}}
}

// write tries j once. Unless the store gives a final answer, the backlog goes on trying.
func (g *Guard) write(ctx context.Context, j job) error {
	err := g.apply(ctx, j)
	if !isFinal(err) {
		g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: a write to the store failed and will be retried",
			slog.String("id", j.ID.String()), slog.Any("error", err))
		g.backlog.add(j)
	}
	return err
}

func isFinal(err error) bool {
	return err == nil || errors.Is(err, ErrNotOwner) || errors.Is(err, ErrRecordUnreadable)
}

func (g *Guard) apply(ctx context.Context, j job) error {
	defer g.watches.wake(j.ID, j.Owner)
	switch j.kind {
	case jobSave:
		return g.save(ctx, j.Write)
	case jobGiveUp:
		err := g.store.renew(ctx, j.Write)
		if errors.Is(err, ErrNotOwner) {
			_, _, err = g.claimAgain(ctx, j.Write) // in case the store lost the record
		}
		return err
	case jobWithdraw:
		// A release cannot remove a claim that has not arrived. So a note is left,
		// under an id of its own, for whoever meets that claim: see clearWithdrawn.
		note := doneRecord("withdrawn", identity{}, Result{})
		noted := g.store.finish(ctx, Write{
			ID: withdrawalID(j.ID, j.Owner), Owner: j.Owner, Data: note.appendTo(nil), TTL: j.TTL,
		})
		if noted != nil && !errors.Is(noted, ErrStoreFull) {
			return noted
		}
		return errors.Join(noted, g.store.release(ctx, j.ID, j.Owner))
	default:
		return g.store.release(ctx, j.ID, j.Owner)
	}
}

// repair applies what is known to be due to an unfinished record, and reports
// whether there was anything. It looks in this guard's backlog and, if thorough,
// in the store.
func (g *Guard) repair(ctx context.Context, held Record, thorough bool) (bool, error) {
	if j := g.backlog.find(claimKey{held.ID, held.Owner}); j != nil {
		return true, g.backlog.try(ctx, j)
	}
	if !thorough {
		return false, nil
	}
	return g.clearWithdrawn(ctx, held)
}

// clearWithdrawn removes a claim that reached the store after its owner had withdrawn it.
func (g *Guard) clearWithdrawn(ctx context.Context, held Record) (bool, error) {
	if yes, err := g.isWithdrawn(ctx, held); !yes {
		return false, err
	}
	return true, g.store.release(ctx, held.ID, held.Owner)
}

func (g *Guard) isWithdrawn(ctx context.Context, held Record) (bool, error) {
	_, err := g.store.get(ctx, withdrawalID(held.ID, held.Owner))
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// A backlog retries jobs until they land or expire. Its goroutine runs only
// while there are some.
type backlog struct {
	g    *Guard
	size atomic.Int64

	mu       sync.Mutex
	lanes    [2]lane // results, and the rest
	draining bool
}

type lane struct {
	jobs  map[claimKey]*job
	bytes int
}

func (b *backlog) count() int64 { return b.size.Load() }

func (b *backlog) laneOf(j *job) (l *lane, budget int) {
	if j.kind == jobSave {
		return &b.lanes[0], maxPendingResultBytes
	}
	return &b.lanes[1], maxPendingOtherBytes
}

func (b *backlog) add(j job) {
	if !b.insert(j) {
		b.g.cfg.logger().LogAttrs(context.Background(), slog.LevelError,
			"idempotency: too many writes are pending; this key's outcome may turn unknown",
			slog.String("id", j.ID.String()))
	}
}

func (b *backlog) insert(j job) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	l, budget := b.laneOf(&j)
	key, cost := claimKey{j.ID, j.Owner}, jobOverheadBytes+len(j.Data)
	if l.jobs[key] != nil {
		return true
	}
	if l.bytes+cost > budget {
		return false
	}
	if l.jobs == nil {
		l.jobs = make(map[claimKey]*job)
	}
	j.Data = bytes.Clone(j.Data)
	// The claim that j concludes blocks its key at least this long.
	j.expires = time.Now().Add(max(j.TTL, b.g.cfg.UnknownTTL))
	l.jobs[key] = &j
	l.bytes += cost
	b.g.observePending(b.size.Add(1))
	if !b.draining {
		b.draining = true
		go b.drain()
	}
	return true
}

func (b *backlog) find(key claimKey) *job {
	if b.count() == 0 {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if j := b.lanes[0].jobs[key]; j != nil {
		return j
	}
	return b.lanes[1].jobs[key]
}

// try applies j, and drops it if there is no point in trying again.
func (b *backlog) try(ctx context.Context, j *job) error {
	err := b.g.apply(ctx, *j)
	if !isFinal(err) && time.Now().Before(j.expires) {
		return err
	}
	if b.remove(j) && j.kind == jobSave && errors.Is(err, ErrNotOwner) {
		b.g.logOvertaken(ctx, j.ID)
	}
	return nil
}

func (b *backlog) remove(j *job) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	l, _ := b.laneOf(j)
	key := claimKey{j.ID, j.Owner}
	if l.jobs[key] != j {
		return false
	}
	delete(l.jobs, key)
	l.bytes -= jobOverheadBytes + len(j.Data)
	if len(l.jobs) == 0 {
		l.jobs = nil
	}
	b.g.observePending(b.size.Add(-1))
	return true
}

func (b *backlog) drain() {
	var pause time.Duration
	for round := b.nextRound(); round != nil; round = b.nextRound() {
		var landed atomic.Bool
		var wg sync.WaitGroup
		for _, j := range round {
			wg.Go(func() {
				if b.try(context.Background(), j) == nil {
					landed.Store(true)
				}
			})
		}
		wg.Wait()
		if landed.Load() {
			pause = 0
			continue
		}
		pause = min(2*pause+10*time.Millisecond, maxBacklogPause)
		time.Sleep(pause)
	}
}

// nextRound picks jobs in a map's random order, so that some which always fail
// cannot hold up the others. With none left, it ends the draining.
func (b *backlog) nextRound() (round []*job) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, l := range b.lanes {
		full := len(round) + jobsPerLaneAndRound
		for _, j := range l.jobs {
			if round = append(round, j); len(round) == full {
				break
			}
		}
	}
	b.draining = round != nil
	return round
}
