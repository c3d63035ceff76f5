package sqlstore_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

func TestPostgresBatches(t *testing.T) {
	t.Parallel()
	d := postgres(t)

	t.Run("concurrent calls share a commit", func(t *testing.T) {
		s, db := d.open(t)
		spread(t, 64, 640, func(i int) error {
			return errors.Join(s.Finish(t.Context(), write(i)), s.Journal().Append(t.Context(), journaltest.Entry(i)))
		})
		for _, table := range []string{"idempotency", "idempotency_journal"} {
			assert.Less(t, scalar[int](t, db, `SELECT count(DISTINCT xmin::text) FROM `+table), 640, table)
		}
	})

	t.Run("a replay neither writes nor locks", func(t *testing.T) {
		s, db := d.open(t)
		require.NoError(t, firstRun(t.Context(), s, write(0)))
		const stamps = `SELECT xmin || ' ' || xmax FROM idempotency`
		before := scalar[string](t, db, stamps)
		held, _, err := s.Claim(t.Context(), write(0))
		require.NoError(t, err)
		assert.True(t, held.Done)
		assert.Equal(t, before, scalar[string](t, db, stamps))
	})

	t.Run("a locked row holds up only its own writers", func(t *testing.T) {
		s, db := d.open(t)
		updated, inserted := claim(t, s, write(-1)), write(-2)
		other, err := db.Begin()
		require.NoError(t, err)
		exec(t, other, `UPDATE idempotency SET done = true`)
		exec(t, other, `INSERT INTO idempotency VALUES (now(), now(), now(), true, $1, $1, '')`, inserted.ID[:])

		waiting := make(chan error)
		go func() { waiting <- s.Renew(t.Context(), updated) }()
		go func() { waiting <- firstRun(t.Context(), s, inserted) }()
		ctx := within(t, patience)
		spread(t, 16, 100, func(i int) error { return firstRun(ctx, s, write(i)) })
		_, err = s.Get(ctx, updated.ID)
		require.NoError(t, err)
		require.ErrorIs(t, s.Release(within(t, 50*time.Millisecond), write(-1).ID, idempotency.Owner{1}), context.DeadlineExceeded)

		require.NoError(t, other.Commit())
		errs := []error{<-waiting, <-waiting}
		assert.ElementsMatch(t, []error{idempotency.ErrNotOwner, nil}, errs)
	})

	t.Run("commits are synchronous, and the session is left as it was", func(t *testing.T) {
		db := d.connect(t, d.newDSN(t)+"&synchronous_commit=off")
		s := newPostgres(t, db)
		exec(t, db, `
			CREATE FUNCTION must_sync() RETURNS trigger LANGUAGE plpgsql AS
				'BEGIN ASSERT current_setting(''synchronous_commit'') = ''on''; RETURN NULL; END';
			CREATE CONSTRAINT TRIGGER t AFTER INSERT OR UPDATE ON idempotency INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION must_sync();
			CREATE CONSTRAINT TRIGGER t AFTER INSERT ON idempotency_journal INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION must_sync()`)
		require.NoError(t, begin(t, s).Commit(t.Context(), claim(t, s, write(0))))
		db.SetMaxOpenConns(1)
		require.NoError(t, firstRun(t.Context(), s, write(1)))
		journaltest.Append(t, s.Journal(), journaltest.Entry(0))
		assert.Equal(t, "off 0 0", scalar[string](t, db, `SELECT concat_ws(' ', current_setting('synchronous_commit'),
			current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout'))`))
	})

	t.Run("the schema is chosen once", func(t *testing.T) {
		s, db := d.open(t)
		db.SetMaxOpenConns(1)
		require.NoError(t, firstRun(t.Context(), s, write(0)))
		want := journaltest.Append(t, s.Journal(), journaltest.Entry(0))
		first := scalar[string](t, db, `SELECT current_schema()`)

		exec(t, db, `CREATE SCHEMA "Other Tenant"; SET search_path = "Other Tenant", `+first)
		found := d.on(t, db)
		exec(t, db, `SET search_path = "Other Tenant"`)
		claim(t, d.on(t, db), write(0))
		for _, s := range []store{s, found} {
			held, _, err := s.Claim(t.Context(), write(0))
			require.NoError(t, err)
			assert.True(t, held.Done)
			assert.Equal(t, want, journaltest.Search(t, s.Journal(), idempotency.Query{}))
		}

		exec(t, db, `CREATE SCHEMA "it's"`)
		for path, want := range map[string]string{`absent`: "no schema that exists", `"it's"`: "has a quote"} {
			exec(t, db, `SET search_path = `+path)
			_, err := d.newStore(t.Context(), db, sqlstore.Config{})
			assert.ErrorContains(t, err, want)
		}
	})

	t.Run("an error at the commit is not a claim", func(t *testing.T) {
		s, db := d.open(t)
		exec(t, db, `CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''refused''; END';
			CREATE CONSTRAINT TRIGGER t AFTER INSERT ON idempotency INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()`)
		_, claimed, err := s.Claim(t.Context(), write(0))
		require.ErrorContains(t, err, "refused")
		assert.False(t, claimed)
	})

	for _, option := range []string{"default_transaction_isolation=serializable", "default_query_exec_mode=simple_protocol", "default_query_exec_mode=exec"} {
		t.Run(option, func(t *testing.T) {
			with := dialect{d.driver, func(t testing.TB) string { return d.newDSN(t) + "&" + option }}
			overlappingBatches(t, with)
			journalPruning(t, with)
		})
	}
}

func TestPostgresKeepsAClaimThroughACrash(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t, "-c", "synchronous_commit=off", "-c", "wal_writer_delay=10s")
	s := newPostgres(t, dialect{driver: "pgx"}.connect(t, server.URL))
	tx := begin(t, s) // so that the store's spare connection dies too
	w := claim(t, s, write(0))
	server.Restart()

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		held, err := s.Get(t.Context(), w.ID)
		require.NoError(c, err)
		assert.Equal(c, w.Data, held.Data)
	}, patience, 10*time.Millisecond)
	require.Error(t, tx.Commit(t.Context(), w))
	assert.NoError(t, begin(t, s).Commit(t.Context(), w))
}

func TestPostgresDoesNotAcknowledgeWhatNoStandbyHas(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t, "-c", "synchronous_standby_names=absent", "-c", "synchronous_commit=local")
	d := dialect{driver: "pgx"}
	db := d.connect(t, server.URL)
	// What this store writes is on the primary alone, as after a canceled commit.
	local := newPostgres(t, db)
	running, done := claim(t, local, write(0)), write(1)
	require.NoError(t, local.Finish(t.Context(), done))
	s := newPostgres(t, d.connect(t, server.URL+"&synchronous_commit=on"))

	const waiting = `SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`
	for name, call := range map[string]func(context.Context) error{
		"a claim":              func(ctx context.Context) error { _, _, err := s.Claim(ctx, write(2)); return err },
		"a repeated claim":     func(ctx context.Context) error { _, _, err := s.Claim(ctx, running); return err },
		"a repeated take-over": func(ctx context.Context) error { return s.TakeOver(ctx, idempotency.Owner{2}, running) },
		"a repeated Replace":   func(ctx context.Context) error { return s.Replace(ctx, idempotency.Record{}, done, true) },
		"a repeated save":      func(ctx context.Context) error { return s.Finish(ctx, done) },
	} {
		t.Run(name, func(t *testing.T) {
			require.Eventually(t, func() bool {
				exec(t, db, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
				return scalar[int](t, db, waiting) == 0
			}, patience, time.Millisecond)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			result := make(chan error, 1)
			go func() { result <- call(ctx) }()
			require.Eventually(t, func() bool { return len(result) > 0 || scalar[int](t, db, waiting) > 0 }, patience, time.Millisecond)
			cancel()
			assert.ErrorIs(t, <-result, context.Canceled)
		})
	}
}

func newPostgres(t *testing.T, db *sql.DB) *sqlstore.Postgres {
	s, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{Logger: quiet})
	require.NoError(t, err)
	return s
}

func begin(t *testing.T, s *sqlstore.Postgres) idempotency.Tx {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel() // which must not end the transaction
	tx, err := s.Begin(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { tx.Rollback(context.WithoutCancel(t.Context())) })
	return tx
}
