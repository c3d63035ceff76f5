package tool

import (
	"cmp"
	"context"
	"crypto/sha256"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// This file keeps track of which answers have reached their clients. Whatever is
// forgotten or in doubt counts as not sent, which leads to a replay and never to a run.

const (
	// maxRemembered is how many requests, results and sessions are each sure to be
	// remembered. At most twice as many are.
	maxRemembered = 10_000

	// sendingWait is how long a call waits to learn whether an answer that is being written gets out.
	sendingWait = 2 * time.Second

	// maxOvertaking is how far a cancellation can be ahead of its request. An older one
	// meant another client's.
	maxOvertaking = 10 * time.Second

	// maxSpread is how far apart calls can arrive that were sent together. No model gives up on a call sooner.
	maxSpread = time.Second

	// maxLocalSpread is that for calls that are timed where they are made.
	maxLocalSpread = 50 * time.Millisecond
)

// A recent is a map that forgets its oldest entries.
type recent[K comparable, V any] struct {
	mu       sync.Mutex
	new, old map[K]V
}

// swap replaces an entry, which is zero if there is none, with what change returns.
func (r *recent[K, V]) swap(key K, change func(V) V) V {
	r.mu.Lock()
	defer r.mu.Unlock()
	v, ok := r.new[key]
	if !ok {
		v = r.old[key]
		if r.new == nil || len(r.new) >= maxRemembered {
			r.new, r.old = map[K]V{}, r.new
		}
	}
	v = change(v)
	r.new[key] = v
	return v
}

func (r *recent[K, V]) get(key K) V { return r.swap(key, func(v V) V { return v }) }

// A Session stands for one conversation with a model or, where there is none, for a caller.
type Session [sha256.Size]byte

type requestKey struct {
	session Session
	id      [sha256.Size]byte
}

func keyOfRequest(session Session, id string) requestKey {
	return requestKey{session, sha256.Sum256([]byte(id))}
}

type heldKey struct {
	session Session
	result  savedResult
}

// answerMemory is what a guard remembers of its answers.
type answerMemory struct {
	guard    *idempotency.Guard
	requests recent[requestKey, requestsWithID]
	results  recent[savedResult, *sending]

	// promised has the running calls whose result a retry was told to come back for.
	// The answer to the first request, which nobody may be waiting for, then does not count.
	promised recent[idempotency.ID, bool]

	// For RepeatsAuto: the writes that a session has made, and how many it had made
	// when it got a result. That is never zero for a result that it has.
	writes recent[Session, writes]
	held   recent[heldKey, int64]

	// For near repeats: the request that ran under each id, and the results that a session has been shown in a question.
	ranFor recent[idempotency.ID, *Answer]
	shown  recent[heldKey, bool]

	// A call may be asked about an equal call and then about a near one, and repeat_of holds one id.
	// firstAnswers has the answer to the first question, for the call that answers the second.
	firstAnswers recent[secondQuestion, idempotency.ID]
}

type secondQuestion struct {
	session     Session
	call, about idempotency.ID
}

type writes struct {
	count       int64
	firstMillis int64 // when the first one ended
}

// A sending is the way of one result to a client. Its record says the
// same to other processes, but only after the answer has gone out.
type sending struct {
	turn    chan struct{} // held while the result is sent or taken back
	lost    bool          // here the last answer that counted did not get through
	sent    bool
	unnoted bool // the store could not be told
}

func (hs *answerMemory) lock(result savedResult) (s *sending, ok bool) {
	s = hs.results.swap(result, func(s *sending) *sending { return cmp.Or(s, &sending{turn: make(chan struct{}, 1)}) })
	select {
	case s.turn <- struct{}{}:
		return s, true
	case <-time.After(sendingWait):
		return s, false
	}
}

func (s *sending) unlock() { <-s.turn }

// wasSent reports whether a result has been sent to a client, as far as is known.
func (hs *answerMemory) wasSent(ctx context.Context, result savedResult) (bool, error) {
	s, ok := hs.lock(result)
	if !ok {
		return false, nil
	}
	defer s.unlock()
	if s.sent && s.unnoted {
		err := hs.guard.SetDelivered(ctx, result.id, result.time(), true) // or it could not be dropped
		s.unnoted = err != nil
		return true, err
	}
	if s.sent || s.lost {
		return s.sent, nil
	}
	return hs.guard.Delivered(ctx, result.id, result.time())
}

// drop deletes a result that has been sent, to make room for the next.
func (hs *answerMemory) drop(ctx context.Context, result savedResult) error {
	// The next may be saved within the same millisecond.
	hs.results.swap(result, func(*sending) *sending { return nil })
	return hs.guard.Drop(ctx, result.id, result.time())
}

// noteWrite counts a call that has gone to the server.
func (hs *answerMemory) noteWrite(session Session) {
	hs.writes.swap(session, func(w writes) writes {
		return writes{w.count + 1, cmp.Or(w.firstMillis, time.Now().UnixMilli())}
	})
}

// hasSeen reports whether a result has been sent to this session.
func (hs *answerMemory) hasSeen(session Session, result savedResult) bool {
	return hs.held.get(heldKey{session, result}) != 0
}

// isOutdated reports whether a session has made a write since it got a result,
// or since an earlier session did.
func (hs *answerMemory) isOutdated(session Session, result savedResult) bool {
	then, now := hs.held.get(heldKey{session, result}), hs.writes.get(session)
	return then != 0 && now.count >= then || now.firstMillis > result.savedMillis
}

// An Answer is the answer to one request, which the client may cancel before it
// is sent, or just after.
type Answer struct {
	g       *Guard
	session Session
	arrived time.Time
	spread  time.Duration
	gone    <-chan struct{}

	cancelled context.Context
	cancel    context.CancelFunc
	ended     atomic.Bool

	// Set before Deliver, if the answer has a result that a later call could be a repeat of.
	result        savedResult
	notesDelivery bool // other processes must learn that it was sent
	ran           bool // this request made the result

	mu       sync.Mutex
	answered time.Time // when it began to be sent
	unwanted bool      // a cancellation may have meant it
	undo     func()    // takes back what Deliver has noted
}

// requestsWithID are the requests under one id: the last, and those that were open when it
// came. Without a session, all of a caller's clients count from the same number.
type requestsWithID struct {
	all            []*Answer
	cancelledEarly time.Time // when a cancellation came before any of them
}

// Begin begins the answer to a request. Over HTTP its cancellation may have overtaken it.
// The caller must call End. gone, which may be nil, is closed if the client leaves.
func (g *Guard) Begin(session Session, id string, gone <-chan struct{}) *Answer {
	key := keyOfRequest(session, id)
	h := &Answer{g: g, session: key.session, arrived: time.Now(), spread: maxSpread, gone: gone}
	h.cancelled, h.cancel = context.WithCancel(context.Background())
	g.answers.requests.swap(key, func(was requestsWithID) requestsWithID {
		if time.Since(was.cancelledEarly) < maxOvertaking {
			h.cancel()
		}
		open := slices.DeleteFunc(slices.Clone(was.all), func(h *Answer) bool { return h.ended.Load() })
		return requestsWithID{all: append(open, h)}
	})
	return h
}

// MadeAt gives the time at which a client on this machine made the call. It must come before the call runs.
func (h *Answer) MadeAt(t time.Time) { h.arrived, h.spread = t, maxLocalSpread }

// End says that the request has been answered, or never will be.
func (h *Answer) End() { h.ended.Store(true) }

// Cancel says that the client does not want the answer.
func (h *Answer) Cancel() { h.cancel() }

// Cancelled returns a context that ends when the client has said so.
func (h *Answer) Cancelled() context.Context { return h.cancelled }

// cameWith reports whether h was sent together with a later request: at about the same time, and
// before its own answer, for which its client is still waiting. A model cannot then have meant one as a retry of the other.
func (h *Answer) cameWith(later *Answer) bool {
	if h == nil || h.session != later.session || later.arrived.Sub(h.arrived).Abs() > later.spread || h.cancelled.Err() != nil {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.answered.IsZero() {
		return !h.unwanted && !h.ended.Load() && !isClosed(h.gone)
	}
	return !h.unwanted && h.answered.After(later.arrived)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// NoteCancellation acts on a client's notice that it does not want an answer. If it
// could mean several requests, none of their answers counts, and none of their tools is stopped.
func (g *Guard) NoteCancellation(session Session, id string) {
	meant := g.answers.requests.swap(keyOfRequest(session, id), func(n requestsWithID) requestsWithID {
		if len(n.all) == 0 {
			n.cancelledEarly = time.Now()
		}
		return n
	}).all
	for _, h := range meant {
		h.mu.Lock()
		undo := h.undo
		h.undo, h.unwanted = nil, true
		h.mu.Unlock()
		if len(meant) == 1 {
			h.cancel()
		}
		if undo != nil {
			undo()
		}
	}
}

// Deliver calls send, which reports whether the answer went out to a client that is still there.
func (h *Answer) Deliver(ctx context.Context, send func() bool) {
	h.mu.Lock()
	h.answered = time.Now()
	h.mu.Unlock()
	if h.result == (savedResult{}) {
		send()
		return
	}
	hs, key := &h.g.answers, heldKey{h.session, h.result}
	ctx = context.WithoutCancel(ctx)
	s, ok := hs.lock(h.result)
	if !ok {
		send()
		return
	}
	defer s.unlock()

	var promised bool
	hs.promised.swap(h.result.id, func(was bool) bool {
		promised = was && h.ran
		return false
	})
	firstHere, first := hs.held.get(key) == 0, !s.sent
	forget := func() {
		if firstHere {
			hs.held.swap(key, func(int64) int64 { return 0 })
		}
	}
	h.mu.Lock()
	wanted := h.cancelled.Err() == nil && !h.unwanted && !promised
	if wanted {
		h.undo = func() {
			s.turn <- struct{}{}
			defer s.unlock()
			if forget(); first {
				s.sent, s.lost = false, true
				h.noteDelivery(ctx, s)
			}
		}
	}
	h.mu.Unlock()

	if wanted && firstHere { // before the client can answer with its next write
		count := hs.writes.get(h.session).count
		hs.held.swap(key, func(int64) int64 { return count + 1 })
	}
	if !send() || !wanted {
		forget()
	} else if first {
		s.sent, s.lost = true, false
		h.noteDelivery(ctx, s)
	}
}

// noteDelivery tells the store, and so other processes, whether the result was sent.
func (h *Answer) noteDelivery(ctx context.Context, s *sending) {
	if !h.notesDelivery {
		return
	}
	err := h.g.guard.SetDelivered(ctx, h.result.id, h.result.time(), s.sent)
	if s.unnoted = err != nil; s.unnoted {
		h.g.log.LogAttrs(ctx, slog.LevelWarn, "idempotency: the store was not told whether an answer reached its client",
			slog.String("id", h.result.id.String()), slog.Bool("reached", s.sent), slog.Any("error", err))
	}
}

// A savedResult names one result under an id, by when it was saved.
type savedResult struct {
	id          idempotency.ID
	savedMillis int64
}

func resultAt(id idempotency.ID, saved time.Time) savedResult {
	return savedResult{id, saved.UnixMilli()}
}

func (r savedResult) time() time.Time { return time.UnixMilli(r.savedMillis) }
