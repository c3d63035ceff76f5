package idemmcp

import (
	"cmp"
	"net/http"
	"regexp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/rules"
)

// metaRPCError marks a saved body as a JSON-RPC error object. Any other body is a
// tool result, or whatever an operator gave in its place.
const metaRPCError = "error"

// judge says what a server's response to a tool call means.
func (c *toolCall) judge(response jsontree.Value) idempotency.Result {
	result, failure := response.Get("result"), response.Get("error")
	switch {
	case failure.Kind() == jsontree.Object:
		res := idempotency.Result{
			Status: http.StatusInternalServerError, Body: []byte(failure.Raw()), Meta: []byte(metaRPCError),
			Effect: errorEffect(failure),
		}
		if res.Effect == idempotency.EffectNone {
			res.Status = http.StatusBadRequest
		}
		return res
	case result.Kind() != jsontree.Object:
		return idempotency.Result{Status: http.StatusBadGateway, Effect: idempotency.EffectUnknown}
	case result.Get("resultType").Text() == "input_required":
		// The client comes back with the same arguments and the input, and that round must run.
		return idempotency.Result{Status: http.StatusAccepted, Effect: idempotency.EffectNone}
	case !isTrue(result.Get("isError")):
		return idempotency.Result{Status: http.StatusOK, Body: []byte(result.Raw())}
	case c.tool.ErrorsHaveNoEffect:
		return idempotency.Result{Status: http.StatusInternalServerError, Effect: idempotency.EffectNone}
	}
	return idempotency.Result{Status: http.StatusInternalServerError, Body: []byte(result.Raw())}
}

// Some servers say "invalid parameters" also of what a tool returned after it ran.
// A complaint about an argument with such a name is saved too, which is the safe side.
var aboutTheResult = regexp.MustCompile(`(?i)result|output|response|return|structured ?content`)

func errorEffect(failure jsontree.Value) idempotency.Effect {
	code := failure.Get("code").Raw()
	if code == "-32602" && aboutTheResult.MatchString(failure.Get("message").Text()) {
		return idempotency.EffectDone
	}
	return cmp.Or(idempotency.Effect(rules.OfRPCError(code)), idempotency.EffectDone)
}

func isTrue(v jsontree.Value) bool { return v.Raw() == "true" }
