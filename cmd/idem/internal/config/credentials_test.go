package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestACredentialOrAForwardedParameterThatCannotWorkIsAMistake(t *testing.T) {
	for file, want := range map[string]string{
		"credentials: [X Token]":                  "want the name of a header",
		"credentials: [host]":                     "Host is not a credential",
		"{credentials: [X-Token], scope: single}": "would bind nothing",
		`routes: [{match: "/{a}", reconcile: {get: "/b?n={a}", found: ., absent: 404, forward_query: [n]}}]`: `"n" is in get already`,
	} {
		_, err := config.Parse("idem.yaml", []byte(file))
		assert.ErrorContains(t, err, want)
	}
}
