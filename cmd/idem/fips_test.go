//go:build unix

package main_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestSealedRecordsReplayInAndOutOfStrictFIPSMode(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(t *testing.T) string{
		"sqlite":   func(*testing.T) string { return "sqlite:idem.db" },
		"redis":    func(t *testing.T) string { return "redis://" + testenv.StartRedis(t).Addr },
		"postgres": func(t *testing.T) string { return testenv.StartPostgres(t).URL },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, dir, store := newBank(t), t.TempDir(), start(t)
			env := append(sealKeys(newKey), "GODEBUG=fips140=only")
			args := []string{"proxy", "--upstream", b.URL, "--store", store}
			strict := testenv.StartIdemWithEnv(t, dir, env, args...)
			usual := testenv.StartIdemWithEnv(t, dir, sealKeys(newKey), args...)

			for _, idem := range []*testenv.Idem{strict, usual} {
				assert.Equal(t, "201 payment 1", payKeyed(strict, "invoice-strict", ""))
				assert.Equal(t, "201 payment 1", payKeyed(usual, "invoice-usual", ""))
				assert.Equal(t, "201 payment 1", payKeyed(idem, "invoice-strict", ""))
				assert.Equal(t, "201 payment 1", payKeyed(idem, "invoice-usual", ""))
				assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "invoice-lost", "drop"))
			}
			assert.Contains(t, runWithKeys(t, dir, env, "list", "--store", store), "POST /v1/payments")
			assert.NotContains(t, strict.Log(), "panic")
		})
	}
}
