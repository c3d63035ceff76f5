package sim

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// A loss is a move that takes the store back to an earlier moment.
type loss struct {
	idempotency.Loss
	name     string
	from, at time.Duration            // it loses the writes between them; with from zero, all
	left     *idempotency.MemoryStore // what the store goes back to
	logged   int                      // how often a guard has logged it
	noticed  bool                     // a living guard had to put a mark back
	followed bool                     // the next loss came before every guard had dealt with this one
}

// A lossTruth is what the store has lost in a history.
type lossTruth struct {
	losses     []*loss // all of the plan, in order
	happened   int     // how many of them have
	lastOwners map[idempotency.ID]idempotency.Owner
}

// addLosses has the store of one plan in four lose writes, once or twice.
func (p *plan) addLosses() {
	r := rand.New(rand.NewPCG(p.seed, 3))
	if p.lossy = oneIn(r, 4); !p.lossy {
		return
	}
	// A store that lost a commit would lose its effect too.
	p.transactional = false
	for _, m := range p.moves {
		for i := 0; m.order != nil && i < len(m.order.stages); i++ {
			for j, kind := range m.order.stages[i] {
				if kind == transactionalTask {
					m.order.stages[i][j] = reconciledTask
				}
			}
		}
	}
	for range pick(r, 1, 1, 2) {
		// It comes at any time, or while the calls of a move are on their way.
		at := pick(r, upTo(r, span+timeout), pick(r, p.moves...).at+upTo(r, 4*time.Millisecond))
		p.moves = append(p.moves, move{
			name: fmt.Sprint(moveLoss, len(p.moves)), kind: moveLoss, at: at, certain: !oneIn(r, 3),
			before: pick(r, at, upTo(r, at+1), min(at, pauseOf(r))),
		})
	}
}

func (w *world) prepareLosses() {
	w.lastOwners = map[idempotency.ID]idempotency.Owner{}
	for _, m := range w.moves {
		if m.kind == moveLoss {
			w.losses = append(w.losses, &loss{
				Loss: idempotency.Loss{ID: m.name, Certain: m.certain}, name: m.name, from: m.at - m.before, at: m.at,
				left: idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
			})
		}
	}
	slices.SortFunc(w.losses, func(a, b *loss) int { return cmp.Compare(a.at, b.at) })
}

// change makes a write, also to what each coming loss is going to leave. The caller holds delivery.
func (w *world) change(write func(*idempotency.MemoryStore) error) error {
	for _, l := range w.losses[w.happened:] {
		if time.Since(w.start) >= l.from {
			break // it is lost, and so the later losses do not find it either
		}
		_ = write(l.left)
	}
	return write(w.memory)
}

// lose takes the store back.
func (w *world) lose() {
	w.delivery.Lock()
	defer w.delivery.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	l := w.losses[w.happened]
	w.memory, w.happened, l.Until = l.left, w.happened+1, time.Now()
	if l.from > 0 {
		l.From = w.start.Add(l.from)
	}
	w.tracef("THE STORE LOSES what was written from %.4f on", l.from.Seconds())
	for _, p := range w.processes {
		for _, earlier := range p.owes {
			earlier.followed = true
		}
		w.startRestoring(p, l)
	}
}

// startRestoring has a process restore after a loss, until that succeeds. The caller holds mu.
func (w *world) startRestoring(p *process, l *loss) {
	if p.owes = append(p.owes, l); len(p.owes) > 1 {
		return
	}
	ctx := (&actor{move: move{name: p.name + " restores", kind: moveLoss}, process: p}).in(p.life)
	w.running.Go(func() {
		time.Sleep(pauseOf(diceFor(w.seed, p.name+l.name)) / 4) // until it notices
		for l != nil && !p.dead() {
			err := p.restore(ctx, l.Loss)
			w.locked(func() {
				w.tracef("%s has restored: %v", p.name, err)
				switch {
				case p.dead():
				case err != nil:
					w.reached[restoreFailed]++
				case len(p.owes) == 1:
					p.owes, l = nil, nil
				default:
					p.owes, l = p.owes[1:], p.owes[1]
				}
			})
			if err != nil {
				time.Sleep(reconnectTime)
			}
		}
	})
}

// A lossyStore is a faultyStore that tells its guard of losses.
type lossyStore struct{ faultyStore }

var _ idempotency.LossyStore = lossyStore{}

func (lossyStore) Remember() int { return 10_000 }

func (s lossyStore) OnLoss(restore func(context.Context, idempotency.Loss) error) func() {
	s.process.restore = restore
	return func() {}
}

func isRestoring(ctx context.Context) bool {
	a := actorOf(ctx)
	return a != nil && a.kind == moveLoss
}

// holds reports whether a claim, a take-over or a read must fail, as a living guard has yet to restore.
func (w *world) holds(ctx context.Context) (held bool) {
	w.locked(func() {
		held = !isRestoring(ctx) && slices.ContainsFunc(w.processes, func(p *process) bool { return len(p.owes) > 0 })
	})
	return held
}

// claimDuringHold finds a record as usual. Else it fails, and may stand until it is taken back.
func (s faultyStore) claimDuringHold(w idempotency.Write) (reply, error) {
	held, err := s.memory.Get(context.Background(), w.ID)
	if err == nil && (held.Done || held.Owner != w.Owner) {
		return reply{record: held}, nil
	}
	if dice := diceFor(s.seed, time.Since(s.start).String()); err != nil && oneIn(dice, 2) {
		_ = s.change(func(m *idempotency.MemoryStore) error {
			_, _, err := m.Claim(context.Background(), w)
			return err
		})
		applied := time.Now()
		s.running.Go(func() {
			time.Sleep(upTo(dice, time.Second))
			s.delivery.Lock()
			defer s.delivery.Unlock()
			if now, _ := s.memory.Get(context.Background(), w.ID); now.Age == time.Since(applied) { // and not its owner's mark
				_ = s.change(func(m *idempotency.MemoryStore) error { return m.Release(context.Background(), w.ID, w.Owner) })
			}
		})
	}
	return reply{}, errHeld
}

// forgot reports whether the store has lost writes that the process did not live to put back. The caller holds mu.
func (w *world) forgot(p *process) bool {
	return p.dead() && (len(p.owes) > 0 || p.lossesSeen < w.happened)
}

// isForgotten reports whether nobody may remember one of the runs under a key. The caller holds mu.
func (w *world) isForgotten(k *keyTruth) bool {
	return w.happened > 0 && slices.ContainsFunc(k.calls, func(a *actor) bool {
		return w.forgot(a.process) && (a.truth != nil || a.worker().landed || a.worker().mayLand)
	})
}

// violateUnlessForgotten notes a violation that a guard's memory must prevent. The caller holds mu.
func (w *world) violateUnlessForgotten(k *keyTruth, v violation, format string, args ...any) {
	if w.isForgotten(k) {
		w.reached[excusedAsForgotten]++
		return
	}
	w.violate(v, format, args...)
}

// A lossLog counts the lines that tell of a loss.
type lossLog struct {
	slog.Handler
	world   *world
	process *process
}

func (lossLog) Enabled(ctx context.Context, _ slog.Level) bool { return isRestoring(ctx) }

func (l lossLog) Handle(_ context.Context, r slog.Record) error {
	if strings.Contains(r.Message, "the store has lost records") {
		l.world.locked(func() { l.process.owes[0].logged++ })
	}
	return nil
}

// checkLossesTold judges what was said of the losses. A later loss may take the record of an earlier one.
func (w *world) checkLossesTold(inspector *process) {
	listed := false
	for info := range inspector.guard.List(context.Background(), idempotency.StateUnknown) {
		listed = listed || info.Front == "store"
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, l := range w.losses {
		tellerMayHaveDied := slices.ContainsFunc(w.crashed, func(p *process) bool { return slices.Contains(p.owes, l) })
		switch last := i == len(w.losses)-1; {
		case last && l.logged > 1:
			w.violate(lossToldTwice, "%s", l.name)
		case !l.Certain && !l.noticed:
		case last && !listed && (l.Certain || !tellerMayHaveDied), l.logged == 0 && !tellerMayHaveDied && !l.followed:
			w.violate(lossUntold, "%s was logged %d times", l.name, l.logged)
		}
	}
}
