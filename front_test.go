package idempotency_test

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// A txWire gives a wire transactions, whose commit is a hook's method "Commit".
type txWire struct{ *wire }

func (w txWire) Begin(context.Context) (idempotency.Tx, error) { return w, nil }
func (txWire) Rollback(context.Context) error                  { return nil }
func (txWire) Interrupt()                                      {}

func (w txWire) Commit(ctx context.Context, c idempotency.Write) error {
	return w.pass("Commit", func() error { return w.Store.Finish(ctx, c) })
}

func TestFailedCommitIsInDoubtUnlessItIsKnownNotToHaveLanded(t *testing.T) {
	for _, tc := range []struct {
		name          string
		lands, outage bool
		verdict       idempotency.Verdict
		runs          int
	}{
		{"it landed, and the store says so", true, false, "ran", 1},
		{"it did not, and the store says so", false, false, "store_unavailable", 2},
		{"it landed, and the store is away", true, true, "commit_unknown", 1},
		{"it did not, and the store is away", false, true, "commit_unknown", 2},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store, runs := txWire{newWire(memory())}, 0
				g := newGuard(t, store, idempotency.Config{})
				run := func() (idempotency.Outcome, error) {
					return g.Run(t.Context(), idempotency.Call{Front: "test", Key: "k", Transactional: true},
						func(context.Context) idempotency.Result {
							runs++
							return idempotency.Result{Status: 200}
						})
				}
				store.once("Commit", func(apply func() error) error {
					if tc.lands {
						require.NoError(t, apply())
					}
					store.cut.Store(tc.outage)
					return errOutage
				})
				out, err := run()
				assert.Equal(t, tc.verdict, out.Verdict)
				assert.Equal(t, tc.verdict == "store_unavailable", errors.Is(err, idempotency.ErrStoreUnavailable))
				assert.Equal(t, tc.outage, errors.Is(err, idempotency.ErrCommitUnknown))

				store.cut.Store(false)
				_, err = run()
				require.NoError(t, err)
				assert.Equal(t, tc.runs, runs)
				time.Sleep(time.Second)
			})
		})
	}
}

func TestAnyFrontFindsTheRecordThatItLeftInsideARequest(t *testing.T) {
	for name, route := range map[string]idempotency.Route{"freed": {}, "abandoned": {Transactional: true}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store, runs := memory(), 0
				cut := txWire{newWire(store)}
				outer, inner := newGuard(t, cut, idempotency.Config{}), newGuard(t, store, idempotency.Config{})
				run := func(ctx context.Context) idempotency.Verdict {
					out, err := inner.Run(ctx, idempotency.Call{Front: "grpc", Key: "k"}, func(context.Context) idempotency.Result {
						runs++
						return idempotency.Result{Status: 200}
					})
					require.NoError(t, err)
					return out.Verdict
				}
				serve(outer.Middleware(route)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
					run(r.Context())
					cut.cut.Store(route.Transactional)
					idempotency.Declare(r.Context(), idempotency.EffectNone)
				})), pay())
				time.Sleep(2 * lease)

				assert.Equal(t, idempotency.VerdictReplayed, run(t.Context()))
				assert.Equal(t, 1, runs)
				cut.cut.Store(false)
				require.NoError(t, outer.Shutdown(t.Context()))
			})
		})
	}
}

func TestOperatorsCallsLeaveAnotherFrontsMetaAsItIs(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	call, meta := idempotency.Call{Front: "grpc", Key: "k"}, []byte("\x01\x01a\x01b") // which would read as a header
	out, err := g.Run(t.Context(), call, func(context.Context) idempotency.Result {
		return idempotency.Result{Effect: idempotency.EffectUnknown}
	})
	require.NoError(t, err)
	info, err := g.Lookup(t.Context(), out.ID)
	require.NoError(t, err)
	found := &idempotency.Response{Header: http.Header{"Content-Type": {"text/plain"}}, Meta: meta}
	require.NoError(t, g.ResolveHappened(t.Context(), out.ID, info.Attempt, found, "seen"))

	info, err = g.Lookup(t.Context(), out.ID)
	require.NoError(t, err)
	assert.Equal(t, meta, info.Response.Meta)
	assert.Empty(t, info.Response.Header)
	out, err = g.Run(t.Context(), call, nil)
	require.NoError(t, err)
	assert.Equal(t, meta, out.Result.Meta)
}

func TestDuplicatesRunOnceThoughTheNestedRecordIsFreedBetweenThem(t *testing.T) {
	store, runs := newWire(memory()), 0
	g, inner := newGuard(t, store, idempotency.Config{}), idempotency.Call{Front: "grpc", Key: "k"}
	var nested idempotency.ID
	serve(g.Middleware(idempotency.Route{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		out, _ := g.Run(r.Context(), inner, func(context.Context) idempotency.Result {
			return idempotency.Result{Effect: idempotency.EffectUnknown}
		})
		nested = out.ID
		idempotency.Declare(r.Context(), idempotency.EffectNone)
	})), pay())

	run := func() {
		_, err := g.Run(t.Context(), inner, func(context.Context) idempotency.Result {
			runs++
			return idempotency.Result{Status: 200}
		})
		require.NoError(t, err)
	}
	store.once("Release", func(apply func() error) error { // as the first leaves for the nested id
		require.NoError(t, apply())
		info, err := g.Lookup(t.Context(), nested)
		require.NoError(t, err)
		_, err = g.ResolveDidNotHappen(t.Context(), nested, info.Attempt, "checked")
		run()
		return err
	})
	run()
	assert.Equal(t, 1, runs)
}
