package idempotency

import "context"

// Declare lets a handler say what its attempt did, whatever status it returns.
// The last declaration counts. A panic makes the outcome unknown all the same.
// Outside a guarded call Declare does nothing.
//
// A declaration is about the whole of the nearest guarded call around it. Declare
// [EffectNone] only when you know that none of that had an effect: the retry will
// run all of it.
func Declare(ctx context.Context, e Effect) {
	if h, ok := ctx.Value(declareKey{}).(*holder); ok {
		h.declared.Store(uint32(e))
	}
}

// IDFromContext returns the id of the record that the calling handler runs
// under, and false outside a guarded call. A reconcile hook gets that of the attempt
// that it is asked about.
func IDFromContext(ctx context.Context) (ID, bool) {
	if id, ok := ctx.Value(idKey{}).(*ID); ok {
		return *id, true
	}
	return ID{}, false
}

// DownstreamKey returns an idempotency key for a call that the handler makes to
// another service, and false outside a guarded call. The key is the same in
// every attempt under one record, and differs by step, so give each of a
// handler's calls a step of its own. A reconcile hook gets the lost attempt's.
//
// The key follows from the call's scope and key alone. Without a scope, two callers
// who pick the same key get the same downstream key, one after the other has expired.
func DownstreamKey(ctx context.Context, step string) (string, bool) {
	id, ok := IDFromContext(ctx)
	if !ok {
		return "", false
	}
	return hashID("downstream", string(id[:]), step).String(), true
}

// A Resumption is where a resumable call stands, for a front that must judge an answer by
// what came before it.
type Resumption struct {
	// Key is the same in every attempt at the call. Unlike [DownstreamKey], it is
	// another once the call's record has expired and its key is used again.
	Key string

	// MayHaveActed says that an earlier attempt, or a step of this one, may have had an effect.
	MayHaveActed bool
}

// ResumptionFromContext describes the nearest guarded call, and returns false unless that has Resume.
func ResumptionFromContext(ctx context.Context) (Resumption, bool) {
	h := holderFrom(ctx)
	if h == nil || h.rec.window == nil {
		return Resumption{}, false
	}
	return Resumption{Key: hashID("use", string(h.rec.window.use[:]), "").String(), MayHaveActed: h.mayHaveActed()}, true
}

func (h *holder) mayHaveActed() bool { return h.resumed || h.steps.mayHaveActed() }

type (
	holderKey  struct{}
	declareKey struct{} // the same holder, unless it is hidden from Declare
	idKey      struct{}
)

// Value makes a holder the context of its work.
func (h *holder) Value(key any) any {
	switch key.(type) {
	case holderKey, declareKey:
		return h
	case idKey:
		return &h.id
	}
	return h.Detached.Value(key)
}

// forLookUp returns the context of a reconcile hook that is asked about the record
// with this id. The hook holds no claim, and cannot declare for work around it.
func forLookUp(ctx context.Context, id ID) context.Context {
	return context.WithValue(context.WithValue(ctx, idKey{}, &id), declareKey{}, false)
}

// holderFrom returns the holder of the nearest guarded call, or nil.
func holderFrom(ctx context.Context) *holder {
	h, _ := ctx.Value(holderKey{}).(*holder)
	return h
}

func (h *holder) effect() Effect { return Effect(h.declared.Load()) }

func (h *holder) isRunningOn(g *Guard) bool { return h != nil && h.g == g && !h.over.Load() }

// isInside reports whether a is made by the work of the attempt that has this
// token. The same call made again, with the context of an attempt that has ended,
// is not: it is a retry.
func (a *attempt) isInside(ctx context.Context, owner Owner) bool {
	for h := holderFrom(ctx); h != nil; h = h.outer {
		if h.owner == owner {
			return !h.over.Load() || h.rec.front != a.call.Front || h.rec.endpoint != a.self.endpoint
		}
	}
	return false
}
