package sqlstore_test

import (
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// The calls that an application makes are tested in bench/compat, with each driver.
func TestPostgresSweeperLeavesAStandby(t *testing.T) {
	t.Parallel()
	primary := testenv.StartPostgres(t)
	name := testenv.NewFaultProxy(t, primary.Addr)
	db, err := sql.Open("pgx", strings.Replace(primary.URL, primary.Addr, name.Addr, 1))
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	store, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	_, err = db.Exec(`INSERT INTO idempotency (id, owner, data, done, claimed_at, lease_until, expires_at)
		VALUES ($1, $1, $1, true, now(), now(), now())`, make([]byte, 16))
	require.NoError(t, err)

	name.Redirect(primary.StartStaleStandby(t).Addr)
	name.CutAll()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := sqlstore.Sweep(store)
		assert.ErrorContains(c, err, "read-only")
	}, time.Minute, time.Millisecond)

	require.NoError(t, db.Ping(), "this leaves a connection to the standby in the pool")
	name.Redirect(primary.Addr)
	deleted, err := sqlstore.Sweep(store)
	require.NoError(t, err)
	assert.EqualValues(t, 1, deleted)
}
