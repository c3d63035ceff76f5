package proxy

import (
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
)

// upstreamKey returns the key header of a resumable write. It must be the same in
// each attempt, whatever the caller lists in Connection.
func (rt *route) upstreamKey(r *http.Request) []string {
	if rt.Intent != nil {
		call, _ := idempotency.ResumptionFromContext(r.Context())
		return []string{call.Key}
	}
	// "k" and k are one key to us, but may be two to the upstream.
	key, _ := keyheader.Parse(r.Header[rt.Header]) // the guard has accepted it
	if bare, _ := keyheader.Parse([]string{key}); bare == key {
		return []string{key}
	}
	return r.Header[rt.Header]
}

// effectWhenSentAgain returns what a response means after a lost attempt. The request
// may have met that attempt upstream, so a refusal says nothing of the write.
func effectWhenSentAgain(resp *http.Response, listed idempotency.Effect) idempotency.Effect {
	status, refusal := resp.StatusCode, resp.Header.Get("Idempotency-Error")
	switch {
	case status/100 == 2 && listed == 0, listed == idempotency.EffectDone && refusal == "":
		return listed
	case effect.OfResponse(effect.Client, status, refusal) == effect.None:
		// The guard keeps the key, and replaces this answer, which reads as "nothing ran".
		return idempotency.EffectNone
	}
	return idempotency.EffectUnknown
}
