package proxy

import (
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// effect returns what a response means, or zero for the guard's default. body is nil
// unless the whole of it is at hand.
func (rt *route) effect(resp *http.Response, body *spool.Body) idempotency.Effect {
	if call, _ := idempotency.ResumptionFromContext(resp.Request.Context()); call.MayHaveActed {
		return effectWhenSentAgain(resp, rt.listedEffect(resp, body))
	}
	if len(resp.Header["Idempotency-Error"]) > 0 {
		return 0 // a guard upstream has said what happened
	}
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusNotFound, http.StatusMethodNotAllowed:
		// The upstream does not take this spelling for the route. Saved, that
		// answer would be replayed to the right spelling too.
		if resp.Request.Context().Value(respelledKey{}) != nil {
			return idempotency.EffectNone
		}
	}
	return rt.listedEffect(resp, body)
}

// listedEffect returns what the route's answers say of a response, or else its effects.
func (rt *route) listedEffect(resp *http.Response, body *spool.Body) idempotency.Effect {
	status := resp.StatusCode
	said, doubt := rt.Answers.Of(answer.Answer{Status: status, Unread: resp.Body != http.NoBody})
	if doubt && body != nil {
		// A body that cannot be inflated stays unread.
		_ = inspect(resp.Request.Context(), resp.Header, body, rt.MaxResponseBytes, func(text []byte) {
			doc, _ := jsontree.ParseInPlace(text) // what is not JSON has no members
			said, doubt = rt.Answers.Of(answer.Answer{Status: status, Text: text, JSON: doc})
		})
	}
	if said != 0 {
		return idempotency.Effect(said)
	}
	listed, in := rt.Effects.Of(status), effect.Middleware
	if _, own := rt.Effects[status]; !own && mayBeConnectError(resp) {
		return 0 // the guard goes by the code in its body
	}
	if rt.Intent != nil {
		in |= effect.Intent
	}
	if doubt && (listed == idempotency.EffectNone || listed == 0 && effect.OfResponse(in, status, "") == effect.None) {
		return idempotency.EffectUnknown
	}
	return listed
}

// mayBeConnectError reports whether a 429 may be Connect's resource_exhausted, which unlike a rate limit can follow the effect.
func mayBeConnectError(resp *http.Response) bool {
	return resp.StatusCode == http.StatusTooManyRequests && resp.Request.Header.Get("Connect-Protocol-Version") != "" &&
		mediaType(resp.Header) == "application/json"
}
