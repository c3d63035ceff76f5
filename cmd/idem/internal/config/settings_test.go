package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestAnIgnoredWildcardNeedsANamedIntent(t *testing.T) {
	for route, warns := range map[string]bool{
		`{match: "/runs/{run}/pay", intent: {ignore: [run]}}`:            true,
		`{match: "/pay/{run...}", intent: {fields: [a], ignore: [run]}}`: true,
		`{match: "/runs/{run}/pay", intent: {name: pay, ignore: [run]}}`: false,
		`{match: "/run/{id}/pay", intent: {ignore: [run]}}`:              false,
	} {
		c, err := config.Parse("idem.yaml", []byte("scope: single\nroutes: ["+route+"]"))
		require.NoError(t, err)
		if assert.Equal(t, warns, len(c.Warnings) == 1, route) && warns {
			assert.Regexp(t, `"run".*give the intent a name, which changes its keys`, c.Warnings[0].Message)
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
