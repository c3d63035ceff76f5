//go:build unix

package main_test

import (
	"encoding/hex"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

var oldKey, newKey = strings.Repeat("0a", 32), strings.Repeat("B", 42) + "A="

func sealKeys(keys ...string) []string { return []string{"IDEM_SEAL_KEYS=" + strings.Join(keys, ",")} }

func runWithKeys(t *testing.T, dir string, env []string, args ...string) string {
	cmd := exec.Command(testenv.BuildIdem(t), args...)
	cmd.Dir, cmd.Env = dir, append([]string{"PATH=" + os.Getenv("PATH")}, env...)
	out, _ := cmd.CombinedOutput()
	return string(out)
}

func TestKeysRotateAndTheStoreShowsNothing(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(t *testing.T, dir string) (store string, raw func() string){
		"sqlite": func(t *testing.T, dir string) (string, func() string) {
			return "sqlite:idem.db", func() (all string) {
				files, _ := filepath.Glob(filepath.Join(dir, "idem.db*"))
				for _, file := range files {
					data, err := os.ReadFile(file)
					require.NoError(t, err)
					all += string(data)
				}
				return all
			}
		},
		"redis": func(t *testing.T, _ string) (string, func() string) {
			server := testenv.StartRedis(t)
			return "redis://" + server.Addr, func() (all string) {
				client := server.Client()
				for _, key := range client.Keys(t.Context(), "*").Val() {
					all += key + client.Get(t.Context(), key).Val()
				}
				return all
			}
		},
		"postgres": func(t *testing.T, _ string) (string, func() string) {
			server := testenv.StartPostgres(t)
			return server.URL, func() string { return string(server.Dump(t)) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, dir := newBank(t), t.TempDir()
			store, raw := start(t, dir)
			shows := func(text string) bool {
				all := raw()
				return strings.Contains(all, text) || strings.Contains(all, hex.EncodeToString([]byte(text)))
			}
			serve := func(env []string, args ...string) *testenv.Idem {
				return testenv.StartIdemWithEnv(t, dir, env, append([]string{"proxy", "--upstream", b.URL, "--store", store, "--journal", "off"}, args...)...)
			}
			require.NoError(t, os.WriteFile(filepath.Join(dir, "keys"), []byte("\ufeff"+newKey+"\r\n"+oldKey+"\r\n"), 0o600))
			before, after := serve(sealKeys(oldKey, newKey)), serve(nil, "--seal-keys-file", "keys")
			for _, idem := range []*testenv.Idem{before, after} {
				assert.Equal(t, "201 payment 1", payKeyed(before, "invoice-old", ""))
				assert.Equal(t, "201 payment 1", payKeyed(after, "invoice-new", ""))
				assert.Equal(t, "201 payment 1", payKeyed(idem, "invoice-old", ""))
				assert.Equal(t, "201 payment 1", payKeyed(idem, "invoice-new", ""))
				assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "invoice-lost", "drop"))
			}
			retired, keyless := serve(sealKeys(newKey)), serve(nil)
			assert.Equal(t, "201 payment 1", payKeyed(retired, "invoice-new", ""))
			assert.Equal(t, "500 record_unreadable", payKeyed(retired, "invoice-old", ""))
			assert.Equal(t, "500 record_unreadable", payKeyed(keyless, "invoice-lost", ""))
			assert.Contains(t, keyless.Log(), "IDEM_SEAL_KEYS")
			assert.Contains(t, runWithKeys(t, dir, nil, "list", "--store", store, "--journal", "off"), "IDEM_SEAL_KEYS")
			assert.Contains(t, runWithKeys(t, dir, sealKeys(oldKey), "list", "--store", store, "--journal", "off"), "POST /v1/payments")
			for _, invoice := range []string{"invoice-old", "invoice-new", "invoice-lost"} {
				assert.Equal(t, 1, b.count(invoice))
			}
			for _, text := range []string{"invoice-", "payment 1", "/v1/payments", "text/plain"} {
				assert.False(t, shows(text), text)
			}

			openOnly := serve(sealKeys(newKey), "--seal=false")
			assert.Equal(t, "201 payment 1", payKeyed(openOnly, "invoice-new", ""))
			assert.Equal(t, "201 payment 1", payKeyed(openOnly, "invoice-plain", ""))
			assert.Equal(t, "201 payment 1", payKeyed(after, "invoice-plain", ""))
			assert.True(t, shows("payment 1"), "the search must be able to find a plain record")
		})
	}
}

func TestBadKeysStopAStartAndAreNotShown(t *testing.T) {
	t.Parallel()
	upstream := newBank(t).URL
	for want, c := range map[string]struct{ env, args []string }{
		"holds no key":       {env: sealKeys()},
		"key 2 is not valid": {env: sealKeys(newKey, oldKey[2:])},
		"not both":           {sealKeys(newKey), []string{"--seal-keys-file", "keys"}},
		"no such file":       {args: []string{"--seal-keys-file", oldKey}},
		"name a file":        {args: []string{"--seal-keys-file", ""}},
		"want true or false": {args: []string{"--seal=" + newKey}},
		"--seal needs keys":  {args: []string{"--seal"}},
	} {
		dir := t.TempDir()
		out := runWithKeys(t, dir, c.env, append([]string{"proxy", "--listen", "127.0.0.1:0", "--upstream", upstream}, c.args...)...)
		assert.Contains(t, out, want)
		assert.NotRegexp(t, oldKey[:8]+"|"+newKey[:8], out)
		assert.NoFileExists(t, filepath.Join(dir, "idem.db"))
	}
}

func TestNoChildInheritsTheKeys(t *testing.T) {
	t.Parallel()
	for _, command := range [][]string{{"tools"}, {"mcp", "--name", "n", "--store", "memory", "--journal", "off"}} {
		dir := t.TempDir()
		runWithKeys(t, dir, append(sealKeys(newKey), "OTHER=kept"), append(command, "--", "sh", "-c", "env > seen")...)
		seen, err := os.ReadFile(filepath.Join(dir, "seen"))
		require.NoError(t, err)
		assert.Contains(t, string(seen), "OTHER=kept")
		assert.NotContains(t, string(seen), newKey)
	}
}
