//go:build unix

package main_test

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestAResolutionIsSealedAsTheServersWouldSealIt(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	resolve := func(env []string) string {
		id := regexp.MustCompile("[0-9a-f]{32}").FindString(runWithKeys(t, dir, sealKeys(oldKey), "list", "--json"))
		return runWithKeys(t, dir, env, "resolve", id, "--happened", "--reason", "seen", "--body", "found")
	}
	plain := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL)
	assert.Equal(t, "500 outcome_unknown", payKeyed(plain, "A-7", "drop"))
	assert.Contains(t, resolve(sealKeys(oldKey)), "no server is known to seal")

	sealing := testenv.StartIdemWithEnv(t, dir, sealKeys(oldKey), "proxy", "--upstream", b.URL)
	for _, invoice := range []string{"A-7", "A-8"} { // a plain record, and a sealed one
		assert.Equal(t, "500 outcome_unknown", payKeyed(sealing, invoice, "drop"))
		assert.Contains(t, resolve(nil), "IDEM_SEAL_KEYS")
		assert.Contains(t, resolve(sealKeys(newKey, oldKey)), "no server is known to seal")
		assert.Contains(t, resolve(sealKeys(oldKey, newKey)), "is settled")
		assert.Equal(t, "200 found", payKeyed(sealing, invoice, ""))
		assert.Equal(t, "500 record_unreadable", payKeyed(plain, invoice, ""))
	}
}
