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
	s, ok := subjectOf(ctx)
	return s.id, ok
}

// AttemptFromContext returns the attempt that the calling handler belongs to, as in [Entry.Attempt], and
// false outside a guarded call. A reconcile hook gets the attempt that it is asked about.
func AttemptFromContext(ctx context.Context) (string, bool) {
	s, ok := subjectOf(ctx)
	if !ok {
		return "", false
	}
	return s.owner.String(), true
}

// DownstreamKey returns an idempotency key for a call that the handler makes to
// another service, and false outside a guarded call. The key is the same in
// every attempt under one record, and differs by step, so give each of a
// handler's calls a step of its own. A reconcile hook gets the lost attempt's.
//
// The key follows from the call's scope and key alone. Inside a [Step] it also follows from
// that step's name, and from how many steps of that name came before. Without a scope, two
// callers who pick the same key get the same downstream key, one after the other has expired.
func DownstreamKey(ctx context.Context, step string) (string, bool) {
	s, ok := subjectOf(ctx)
	if !ok {
		return "", false
	}
	if s.step != nil && !s.step.keySource.IsZero() {
		s.id = s.step.keySource
	}
	return hashID("downstream", string(s.id[:]), step).String(), true
}

// IsCorrection tells a reconcile hook that it is asked about a corrected request: one for the same
// intent as the attempt that failed, but with other values in fields that the intent neither names
// nor ignores. If the hook then returns [ErrDidNotHappen], the corrected request runs. So a hook that
// searches by such a field, as by an amount, must return [ErrRequestMismatch] when this is true.
func IsCorrection(ctx context.Context) bool {
	s, _ := subjectOf(ctx)
	return s.corrects
}

// A subject is the record that work runs under, or that a reconcile hook is asked about.
type subject struct {
	id       ID
	owner    Owner
	step     *stepRef
	corrects bool
}

func subjectOf(ctx context.Context) (subject, bool) {
	switch v := ctx.Value(subjectKey{}).(type) {
	case *holder:
		return subject{id: v.id, owner: v.owner, step: v.rec.step}, true
	case subject:
		return v, true
	}
	return subject{}, false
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
	subjectKey struct{} // the same holder, or the subject of a look-up
)

// Value makes a holder the context of its work.
func (h *holder) Value(key any) any {
	switch key.(type) {
	case holderKey, declareKey, subjectKey:
		return h
	}
	return h.Detached.Value(key)
}

// forLookUp returns the context of a reconcile hook that is asked about a lost attempt.
// The hook holds no claim, and cannot declare for work around it.
func forLookUp(ctx context.Context, lost *foundRecord, corrects bool) context.Context {
	ctx = context.WithValue(ctx, subjectKey{}, subject{id: lost.ID, owner: lost.Owner, step: lost.step, corrects: corrects})
	return context.WithValue(ctx, declareKey{}, false)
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
