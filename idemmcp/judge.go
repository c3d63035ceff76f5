package idemmcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/jsontree"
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
			Effect: c.errorEffect(failure),
		}
		c.logFailure(res.Effect, failure.Get("message").Text(), slog.String("code", fmt.Sprintf("%.20s", failure.Get("code").Raw())))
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
	case c.tool.ErrorsAreUnknown:
		c.logFailure(idempotency.EffectUnknown, textOf(result))
		return idempotency.Result{Status: http.StatusInternalServerError, Effect: idempotency.EffectUnknown}
	case c.tool.ErrorsHaveNoEffect:
		return idempotency.Result{Status: http.StatusInternalServerError, Effect: idempotency.EffectNone}
	}
	return idempotency.Result{Status: http.StatusInternalServerError, Body: []byte(result.Raw())}
}

func (t Tool) validateErrors() error {
	var errs []error
	if t.ErrorsHaveNoEffect && t.ErrorsAreUnknown {
		errs = append(errs, errors.New("ErrorsHaveNoEffect and ErrorsAreUnknown rule each other out"))
	}
	for _, code := range slices.Sorted(maps.Keys(t.Effects)) {
		if e := t.Effects[code]; e != idempotency.EffectDone && e != idempotency.EffectNone && e != idempotency.EffectUnknown {
			errs = append(errs, fmt.Errorf("the code %d in Effects needs EffectDone, EffectNone or EffectUnknown", code))
		}
	}
	return errors.Join(errs...)
}

func (c *toolCall) errorEffect(failure jsontree.Value) idempotency.Effect {
	code, err := strconv.Atoi(failure.Get("code").Raw())
	if err != nil {
		return idempotency.EffectDone
	}
	byDefault := idempotency.Effect(effect.OfRPCError(code, failure.Get("message").Text(), c.name))
	return cmp.Or(c.tool.Effects[code], byDefault, idempotency.EffectDone)
}

const maxLoggedRunes = 1000

// logFailure keeps the server's own words, which the record of an unknown outcome does not have.
func (c *toolCall) logFailure(effect idempotency.Effect, message string, attrs ...slog.Attr) {
	level, what := slog.LevelInfo, "idemmcp: the server answered a call with an error"
	if effect == idempotency.EffectUnknown {
		level, what = slog.LevelWarn, "idemmcp: the server's error leaves a call's outcome unknown"
	}
	attrs = append(attrs, slog.String("tool", fmt.Sprintf("%.128s", c.name)), slog.String("error", fmt.Sprintf("%.*s", maxLoggedRunes, message)))
	c.g.cfg.Logger.LogAttrs(context.Background(), level, what, attrs...)
}

func isTrue(v jsontree.Value) bool { return v.Raw() == "true" }
