package idempotency

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/identity/caller"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

// A keylessWrite passes a route with labels unguarded. It is journaled as a run with no record,
// since a search for its labels would otherwise say "done once" of what was done twice.
// It is watched as in shadow mode, so that nothing refuses it or holds its body back.
type keylessWrite struct {
	*shadowedRequest
	attempt attempt

	// described runs when the body has come, which may be on another goroutine, or else at the end.
	described sync.Once
	opened    bool // false if a guard further in has taken the write over
}

type keylessKey struct{}

func (h *guarded) passKeyless(w http.ResponseWriter, r *http.Request) {
	leaveKeylessToInnerGuard(r)
	k := new(keylessWrite)
	(&shadowed{h}).watch(w, r, func(ctx context.Context, p *shadowedRequest) context.Context {
		k.shadowedRequest = p
		if p.body.AtEnd = k.start; p.body.Whole() {
			k.start()
		}
		return context.WithValue(ctx, keylessKey{}, k)
	}, func(context.Context, *shadowedRequest) { k.end() })
}

// leaveKeylessToInnerGuard keeps one write from being journaled as two.
func leaveKeylessToInnerGuard(r *http.Request) {
	if outer, ok := r.Context().Value(keylessKey{}).(*keylessWrite); ok {
		outer.described.Do(func() {})
	}
}

// start comes before the handler has the body's last bytes, so that a crash cannot hide the write.
func (k *keylessWrite) start() {
	k.described.Do(func() {
		k.describe()
		ctx := k.asked.Context()
		if err := k.attempt.journalStart(ctx); err != nil {
			k.attempt.log(ctx, "idempotency: the start of a write without a key is missing from the journal", VerdictStarted, err)
		}
	})
}

func (k *keylessWrite) describe() {
	h, r := k.h.guarded, k.asked
	call := Call{Front: frontHTTP, method: r.Method, Operation: fingerprint.Path(r), Pattern: h.patternOf(r), Endpoint: fingerprint.Endpoint(r), Scope: k.write.Call.Scope}
	call.SecretScope = caller.Source(h.sender(r)).Shows(call.Scope)
	ctx, cancel := context.WithTimeout(r.Context(), h.g.cfg.StoreTimeout)
	defer cancel()
	h.g.shielded(ctx, func() { _ = k.readBody(ctx, &call) }) // it passes whatever its body
	if call.Fields == nil {
		call.Fields = h.labels(r, nil) // those in the path and the query
	}
	if call.Params != (Digest{}) {
		call.Params = fingerprint.Vary(call.Params, r, h.route.Vary)
	}
	k.attempt, k.opened = attempt{g: h.g, call: call}, true
	k.attempt.open()
}

func (k *keylessWrite) end() {
	defer k.free()
	if k.described.Do(k.describe); !k.opened {
		return
	}
	defer k.attempt.close()
	ctx, verdict := k.asked.Context(), VerdictRan
	switch k.judge(ctx); k.write.Effect {
	case EffectNone:
		verdict = VerdictNoEffect
	case EffectUnknown:
		verdict = VerdictUnknown
	default:
	}
	e := k.attempt.entry(verdict)
	e.Status, e.Duration = k.write.Status, time.Since(k.write.Began)
	k.attempt.journalEnd(ctx, e)
}
