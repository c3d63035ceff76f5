package sim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/idempotency/idempotency"
)

// Every front is served over HTTP, so that one client judges all the answers. The
// body of an answer names, as a JSON string, the call whose work produced it.

var payIntent = &idempotency.Intent{Name: "pay", Fields: []string{"invoice"}}

func (w *world) handler(g *idempotency.Guard, f front) http.Handler {
	var route idempotency.Route
	if w.intent {
		route.Scope, route.BindCredentials, route.Intent = idempotency.SingleCaller, true, payIntent
	}
	switch f {
	case viaDo:
		return http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) { w.serveDo(rw, r) })
	case viaNestedDo:
		route.Timeout = outerTimeout
		return g.Middleware(route)(http.HandlerFunc(w.serveAroundDo))
	default:
		route.Transactional, route.ReadBeforeWrite = w.transactional, w.readBeforeWrite
		if w.reconcile {
			route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
				name, err := w.lookUp(r.Context())
				if err != nil {
					return nil, err
				}
				return successOf(name), nil
			}
		}
		return g.Middleware(route)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
			respond(rw, w.work(r.Context(), decode(r)), actorOf(r.Context()).name)
		}))
	}
}

// serveAroundDo is a guarded handler whose only work is a Do with the same key.
func (w *world) serveAroundDo(rw http.ResponseWriter, r *http.Request) {
	outer := actorOf(r.Context())
	inner := &actor{move: outer.move, process: outer.process, key: outer.key, outer: outer, sentAfter: outer.sentAfter}
	inner.name += "/do"
	w.locked(func() { outer.ran, outer.inner = true, inner })
	defer w.locked(func() { outer.ended = true })
	if w.serveDo(rw, r.WithContext(inner.in(r.Context()))) == idempotency.VerdictNoEffect {
		w.locked(func() { outer.harmless = true })
		idempotency.Declare(r.Context(), idempotency.EffectNone)
	}
}

// params include the caller, since Do has no credentials to compare.
type params struct {
	request
	From int
}

func (w *world) serveDo(rw http.ResponseWriter, r *http.Request) idempotency.Verdict {
	a, req := actorOf(r.Context()), decode(r)
	task := idempotency.Task[params, string]{
		Name: "pay", Key: req.Key, Params: params{req, req.Caller}, Transactional: w.transactional, ReadBeforeWrite: w.readBeforeWrite,
	}
	if w.intent {
		task.Scope, task.Intent = idempotency.SingleCaller(nil), payIntent
	}
	if w.reconcile {
		task.Reconcile = func(ctx context.Context, _ params) (string, error) { return w.lookUp(ctx) }
	}
	name, out, err := idempotency.Do(r.Context(), a.process.guard, task, func(ctx context.Context, p params) (string, error) {
		if w.work(ctx, p.request) != http.StatusOK {
			return "", errors.New(a.name)
		}
		return a.name, nil
	})
	if refusal, ok := errors.AsType[*idempotency.Error](err); ok {
		idempotency.WriteError(rw, r, refusal)
	} else if err != nil {
		respond(rw, http.StatusInternalServerError, err.Error())
	} else {
		respond(rw, http.StatusOK, name)
	}
	return out.Verdict
}

// decode leaves it to checkStart to report a damaged request.
func decode(r *http.Request) (req request) {
	_ = json.NewDecoder(r.Body).Decode(&req)
	req.Caller, _ = strconv.Atoi(r.Header.Get("Authorization"))
	return req
}

func respond(rw http.ResponseWriter, status int, name string) {
	rw.WriteHeader(status)
	fmt.Fprintf(rw, "%q", name)
}

func successOf(name string) *idempotency.Response {
	return &idempotency.Response{Status: http.StatusOK, Body: fmt.Appendf(nil, "%q", name)}
}
