package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestAnIgnoredWildcardNeedsANamedIntent(t *testing.T) {
	for route, refused := range map[string]bool{
		`{match: "/runs/{run}/pay", intent: {ignore: [run]}}`:            true,
		`{match: "/pay/{run...}", intent: {fields: [a], ignore: [run]}}`: true,
		`{match: "/runs/{run}/pay", intent: {name: pay, ignore: [run]}}`: false,
		`{match: "/run/{id}/pay", intent: {ignore: [run]}}`:              false,
	} {
		_, err := config.Parse("idem.yaml", []byte("scope: single\nroutes: ["+route+"]"))
		if assert.Equal(t, refused, err != nil, route) && refused {
			assert.Regexp(t, `"run".*add a name.*changes every key`, err.Error())
		}
	}
}

func TestMistakesInCORSAndVaryAreNamed(t *testing.T) {
	for file, want := range map[string]string{
		"cors: true": "origins",
		"cors: {}":   "needs origins",
		`cors: {origins: ["*"], credentials: true}`: "any page",
		"cors: {origins: [https://a.example/]}":     "no path",
		"cors: {origins: [a.example]}":              "want an origin",
		`vary: [""]`:                                "vary",
		`vary: ["a b"]`:                             "vary",
	} {
		_, err := config.Parse("idem.yaml", []byte(file))
		assert.ErrorContains(t, err, want, file)
	}
}
