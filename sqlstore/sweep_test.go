package sqlstore_test

import (
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/sqlstore"
)

func idleSweeping(t *testing.T, d dialect) {
	s, db := d.open(t)
	fill(t, d, db, 1200, -time.Hour)
	fill(t, d, db, 3, time.Hour)
	sqlstore.SweepEvery(s, 10*time.Millisecond)
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Equal(c, 3, scalar[int](t, db, `SELECT count(*) FROM idempotency`))
	}, patience, 10*time.Millisecond)
	runtime.KeepAlive(s)
}

func TestADroppedStoreIsCollected(t *testing.T) {
	s, _ := sqlite.open(t)
	claim(t, s, write(0))
	dropped := weak.Make(s.(*sqlstore.SQLite))
	assert.Eventually(t, func() bool { runtime.GC(); return dropped.Value() == nil }, patience, 50*time.Millisecond)
}

func TestSQLiteShrinksItsLogAfterALongRead(t *testing.T) {
	const limit = 16 << 20
	for _, idle := range []bool{false, true} {
		dsn := sqlite.newDSN(t)
		s := sqlite.on(t, sqlite.connect(t, dsn))
		logSize := func() int {
			info, err := os.Stat(strings.TrimPrefix(dsn, "file:") + "-wal")
			require.NoError(t, err)
			return int(info.Size())
		}
		reader, err := sqlite.connect(t, dsn).Begin()
		require.NoError(t, err)
		exec(t, reader, `SELECT count(*) FROM idempotency`)
		w := write(0)
		w.Data = make([]byte, limit+1<<20)
		claim(t, s, w)
		require.Greater(t, logSize(), limit)
		require.NoError(t, reader.Rollback())

		if idle {
			sqlstore.SweepEvery(s, 10*time.Millisecond)
		} else {
			require.NoError(t, firstRun(t.Context(), s, write(1)))
		}
		assert.Eventually(t, func() bool { return logSize() <= limit }, patience, 10*time.Millisecond, "idle: %v", idle)
		runtime.KeepAlive(s)
	}
}
