package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestAnInvisibleCharacterIsNamedOnlyWhereItBreaksTheFile(t *testing.T) {
	for text, want := range map[string]string{
		"scope:\n\theader: X-Tenant\n":                       "c:2: not valid YAML: column 1 has a tab",
		"scope:\n  header:\u00a0X-Tenant\n  trusted: true\n": "c:2: not valid YAML: column 10 has a no-break space",
		"# a\tb\nscope: single\u200b\n":                      "c:2: not valid YAML: column 14 has an unusual or invisible space (U+200B)",
	} {
		_, err := config.Parse("c", []byte(text))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "c:1: not valid YAML: column")
	}
	_, err := config.Parse("c", []byte("scope:\tsingle # a\u00a0b\n"))
	assert.NoError(t, err)
}

func TestALookUpThatCouldGoWrongDoesNotLoad(t *testing.T) {
	const named = `intent: {name: pay, fields: [n], ignore: [run, meta]}, `
	for route, want := range map[string]string{
		named + `reconcile: {get: "/{n}", list: data}`:                                          `"more: none"`,
		named + `reconcile: {get: "/{n}", list: data, more: false}`:                             "or none",
		named + `reconcile: {get: "/{n}", list: data, more: .}`:                                 "or none",
		named + `reconcile: {get: "/{n}", list: data, more: none, found: id}`:                   "cannot go with list",
		named + `reconcile: {get: "/{n}", absent: 404}`:                                         `"found: id"`,
		named + `reconcile: {get: "/{run}/{n}", absent: 404, found: id}`:                        `asks by ["run"], which the intent ignores`,
		named + `reconcile: {get: "/{n}", absent: 404, found: id, forward_query: ["meta[at]"]}`: `asks by ["meta.at"]`,
		`intent: {ignore: [run]}`:                                                               `"name: pay", which changes every key`,
	} {
		_, err := config.Parse("c", []byte(`{scope: single, routes: [{match: "POST /runs/{run}/pay", `+route+`}]}`))
		assert.ErrorContains(t, err, want, route)
	}
}
