// Package answer holds the rules by which a user says what an answer means, where its
// status alone does not tell: a refusal sent under 200, or a tool's error.
package answer

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// A Rule gives an effect to the answers that meet all of its conditions.
type Rule struct {
	Statuses []int
	Where    Where
	Contains string
	Effect   effect.Effect
}

func (r *Rule) needsBody() bool { return len(r.Where) > 0 || r.Contains != "" }

// Validate reports the first mistake in a rule.
func (r *Rule) Validate() error {
	for _, status := range r.Statuses {
		switch {
		case status < 200 || status > 599:
			return fmt.Errorf("has the status %d: want 200 to 599", status)
		case status < 300 && r.Effect == effect.None && !r.needsBody():
			return errors.New("a success cannot mean none, as every retry would run again: say by where or contains which answers are refusals")
		}
	}
	switch {
	case r.Effect < effect.Done || r.Effect > effect.Unknown:
		return errors.New("needs an effect: done, none or unknown")
	case len(r.Statuses) == 0 && !r.needsBody():
		return errors.New("would fit every answer: give it a status, where or contains")
	}
	return r.Where.Validate()
}

// An Answer is what rules are held against.
type Answer struct {
	Status int
	Text   []byte         // for Contains
	JSON   jsontree.Value // for Where, and its strings for Contains; zero if there is none
	Unread bool           // there is a body, but it could not be read whole
}

// Rules are tried in order.
type Rules []Rule

// NeedBody reports whether the body can matter to an answer with this status.
func (rules Rules) NeedBody(status int) bool {
	return slices.ContainsFunc(rules, func(r Rule) bool { return r.needsBody() && r.takes(status) })
}

func (r *Rule) takes(status int) bool {
	return len(r.Statuses) == 0 || slices.Contains(r.Statuses, status)
}

// Of returns the effect of the first rule that fits, or zero. doubt says that a rule
// before it could not be judged. Nothing may then free the key, so a later None is Unknown.
func (rules Rules) Of(a Answer) (_ effect.Effect, doubt bool) {
	for i := range rules {
		switch r := &rules[i]; r.fit(a) {
		case Unclear:
			doubt = true
		case Partly:
			// One throttled item in a batch does not show that the others did nothing.
			if r.Effect != effect.None {
				return r.Effect, doubt
			}
		case Wholly:
			if doubt && r.Effect == effect.None {
				return effect.Unknown, true
			}
			return r.Effect, doubt
		case Not:
		}
	}
	return 0, doubt
}

func (r *Rule) fit(a Answer) Fit {
	switch {
	case !r.takes(a.Status):
		return Not
	case a.Unread && r.needsBody():
		return Unclear
	case !bytes.Contains(a.Text, []byte(r.Contains)) && !hasString(a.JSON, r.Contains):
		return Not
	}
	fit := r.Where.Fit(a.JSON)
	if fit == Wholly && isPartialSuccess(a.JSON) {
		return Partly
	}
	return fit
}

// isPartialSuccess reports whether an answer, or one in a batch, has data beside its errors. That is
// how GraphQL answers a mutation that was done, when a field that was asked of its result failed.
func isPartialSuccess(v jsontree.Value) bool {
	for item := range v.Items() {
		if isPartialSuccess(item) {
			return true
		}
	}
	if errs := v.Get("errors"); errs.Kind() != jsontree.Array || errs.Empty() {
		return false
	}
	for _, field := range v.Get("data").Members() {
		if field.Kind() != jsontree.Null {
			return true
		}
	}
	return false
}

// hasString finds text that JSON has written with escapes.
func hasString(v jsontree.Value, text string) bool {
	for item := range v.Items() {
		if hasString(item, text) {
			return true
		}
	}
	for _, member := range v.Members() {
		if hasString(member, text) {
			return true
		}
	}
	return v.Kind() == jsontree.String && strings.Contains(v.Text(), text)
}
