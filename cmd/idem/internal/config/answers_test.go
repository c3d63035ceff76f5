package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestMistakesInAnswersAndOnly(t *testing.T) {
	for settings, want := range map[string]string{
		"answers: [{status: 200, effect: none}]": "a success cannot mean none",
		"answers: [{effect: done}]":              "would fit every answer",
		"answers: [{contains: a}]":               "needs an effect",
		"answers: [{status: 5xx, effect: none}]": "want a status from 200 to 599",
		"only: {a: {b: c}}":                      "with a dotted name",
		"only: {a..b: c}":                        "dotted path",
		"only: {a: []}":                          "empty list",
		"only: {op: a}, intent: {fields: [n]}}, {match: POST /a, intent: {fields: [n]}": "a name of its own",
		"only: {}":                  "is empty",
		"ttl: 1h}, {match: POST /a": "give that route an only",
		"only: {a: b}, intent: {fields: [a]}, reconcile: {get: '/a/{a}', absent: 404, found: id, background: true}": "needs an intent with a name",
	} {
		_, err := config.Parse("idem.yaml", []byte("scope: single\nroutes: [{match: POST /a, "+settings+"}]"))
		assert.ErrorContains(t, err, want, settings)
	}
}
