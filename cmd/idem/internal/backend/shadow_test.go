package backend_test

import (
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
)

func TestShadowModeStartsWithoutItsJournalAndRecovers(t *testing.T) {
	for _, kind := range []string{"file:", "sqlite:"} {
		dir := filepath.Join(t.TempDir(), "later")
		opts := backend.Options{Store: "sqlite:" + filepath.Join(dir, "idem"), Journal: kind + filepath.Join(dir, "idem"), OnlyShadow: true}
		b, err := open(t, opts)
		require.NoError(t, err)
		require.NoError(t, b.Ready(t.Context()))
		e := idempotency.Entry{Time: time.Now(), Attempt: "a", Verdict: idempotency.VerdictShadowed}
		require.Error(t, b.Journal.Append(t.Context(), e))

		require.NoError(t, os.Mkdir(dir, 0o700))
		require.Eventually(t, func() bool { return b.Journal.Append(t.Context(), e) == nil }, time.Minute, 20*time.Millisecond)
		require.NoError(t, b.Close())
	}
}

func TestShadowModeStillRefusesAMistakenFlag(t *testing.T) {
	for _, opts := range []backend.Options{{Store: "postgress://db"}, {Store: "memory", Journal: "journal.txt"}, {Store: "sqlite:"}} {
		opts.OnlyShadow = true
		_, err := open(t, opts)
		assert.Error(t, err, opts.Store)
	}
}

func TestProcessesThatStartTogetherKeepOneShadowKey(t *testing.T) {
	state := t.TempDir()
	t.Setenv("XDG_STATE_HOME", state)
	b, err := open(t, backend.Options{Store: "memory", Journal: "off"})
	require.NoError(t, err)
	hashKey := func() string {
		journal, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal"), idempotency.FileJournalConfig{})
		if !assert.NoError(t, err) {
			return ""
		}
		defer journal.Close()
		g, _ := idempotency.New(b.Store, idempotency.Config{Journal: journal, Keyring: b.ShadowKeyring(t.Context())})
		g.RecordShadow(t.Context(), new(idempotency.ShadowedCall))
		assert.NoError(t, g.Shutdown(t.Context()))
		for e, err := range journal.Search(t.Context(), idempotency.Query{}) {
			if assert.NoError(t, err) {
				return e.Shadow.HashKey
			}
		}
		return ""
	}
	var wg sync.WaitGroup
	keys := make([]string, 8)
	for i := range keys {
		wg.Go(func() { keys[i] = hashKey() })
	}
	wg.Wait()
	for _, key := range keys {
		assert.Equal(t, hashKey(), key)
	}
	file := filepath.Join(state, "idem", "shadow.key")
	info, err := os.Stat(file)
	require.NoError(t, err)
	assert.True(t, info.Mode().Perm() == 0o600 || runtime.GOOS == "windows")

	t.Setenv("XDG_STATE_HOME", file) // no directory can be made there
	assert.NotContains(t, []string{"", keys[0]}, hashKey())
}
