package sqlstore

import (
	"bytes"
	"database/sql"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
)

func TestASQLiteBatchLeavesLargeRecordsToBeReadAlone(t *testing.T) {
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db"))
	require.NoError(t, err)
	defer db.Close()
	s, err := NewSQLite(t.Context(), db, Config{})
	require.NoError(t, err)
	record := func(n byte, size int) idempotency.Write {
		return idempotency.Write{
			ID: idempotency.ID{n}, Owner: idempotency.Owner{n}, Data: bytes.Repeat([]byte{n}, size), Lease: time.Hour, TTL: time.Hour,
		}
	}
	small, large, running := record(1, maxSharedBytes), record(2, maxSharedBytes+1), record(3, maxSharedBytes+1)
	require.NoError(t, s.Finish(t.Context(), small))
	require.NoError(t, s.Finish(t.Context(), large))
	_, _, err = s.Claim(t.Context(), running)
	require.NoError(t, err)

	replay := func(k kind, w idempotency.Write) *op {
		return &op{kind: k, Write: idempotency.Write{ID: w.ID, Owner: idempotency.Owner{9}}}
	}
	shares, release := replay(kindClaim, small), &op{kind: kindRelease, Write: running, from: running.Owner}
	left := []*op{replay(kindClaim, large), replay(kindGet, large)}
	require.NoError(t, s.apply(t.Context(), append([]*op{shares, release}, left...)))
	require.Equal(t, small.Data, shares.held.Data)
	require.True(t, release.wrote, "a write needs none of the old data")
	for _, o := range left {
		require.ErrorIs(t, o.err, errAlone)
		require.Nil(t, o.held)
		require.NoError(t, s.apply(t.Context(), []*op{o}))
		require.NoError(t, o.err)
		require.Equal(t, large.Data, o.held.Data)
	}
}
