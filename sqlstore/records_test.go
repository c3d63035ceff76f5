package sqlstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

func oneConnection(t *testing.T, d dialect) {
	db := d.connect(t, d.newDSN(t))
	db.SetMaxOpenConns(1)
	s, ctx := d.on(t, db), within(t, patience)
	spread(t, 16, 64, func(i int) error {
		_, _, err := s.ListUnfinished(ctx, "", 10)
		return errors.Join(err, firstRun(ctx, s, write(i)), s.Journal().Append(ctx, journaltest.Entry(i)))
	})
	found := 0
	for _, err := range s.Journal().Search(ctx, idempotency.Query{}) {
		require.NoError(t, err)
		_, err = s.Get(ctx, write(found).ID) // so the search holds no connection
		require.NoError(t, err)
		found++
	}
	assert.Equal(t, 64, found)
}

func overlappingBatches(t *testing.T, d dialect) {
	const keys, rivals = 150, 8
	dsn := d.newDSN(t)
	stores := []store{d.on(t, d.connect(t, dsn)), d.on(t, d.connect(t, dsn)), d.on(t, d.connect(t, dsn))}
	var wins [keys]atomic.Int32
	spread(t, 96, keys*rivals, func(i int) error {
		s, w := stores[i%len(stores)], write(i/rivals)
		w.Owner[1] = byte(i % rivals)
		held, claimed, err := s.Claim(t.Context(), w)
		if !claimed {
			assert.Equal(t, w.Data, held.Data)
			return err
		}
		wins[i/rivals].Add(1)
		return errors.Join(s.Renew(t.Context(), w), s.Finish(t.Context(), w))
	})
	for i := range wins {
		assert.EqualValues(t, 1, wins[i].Load(), "key %d", i)
	}
}

func badRow(t *testing.T, d dialect) {
	s, db := d.open(t)
	for table, bad := range map[string]string{"idempotency": "length(NEW.data) = 1", "idempotency_journal": "NEW.time_us = 1"} {
		exec(t, db, fmt.Sprintf(d.pick(
			`CREATE FUNCTION refuse_%[1]s() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''refused''; END';
			CREATE TRIGGER refuse BEFORE INSERT ON %[1]s FOR EACH ROW WHEN (%[2]s) EXECUTE FUNCTION refuse_%[1]s()`,
			`CREATE TRIGGER refuse_%[1]s BEFORE INSERT ON %[1]s WHEN %[2]s BEGIN SELECT RAISE(ABORT, 'refused'); END`), table, bad))
	}
	spread(t, 50, 100, func(i int) error {
		w, e := write(i), journaltest.Entry(i)
		if i%10 != 0 {
			return errors.Join(firstRun(t.Context(), s, w), s.Journal().Append(t.Context(), e))
		}
		w.Data, e.Time = []byte{0}, time.UnixMicro(1)
		_, _, err := s.Claim(t.Context(), w)
		assert.ErrorContains(t, err, "refused")
		assert.ErrorContains(t, s.Journal().Append(t.Context(), e), "refused")
		return nil
	})
	assert.Equal(t, 90, scalar[int](t, db, `SELECT count(*) FROM idempotency WHERE done`))
	assert.Len(t, journaltest.Search(t, s.Journal(), idempotency.Query{}), 90)
}

func cancelledCallers(t *testing.T, d dialect) {
	s, _ := d.open(t)
	spread(t, 32, 400, func(i int) error {
		w := write(i)
		if i%2 == 0 {
			return firstRun(t.Context(), s, w)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*5*time.Microsecond)
		defer cancel()
		_, _, err := s.Claim(ctx, w)
		clear(w.Data) // the race detector objects if the batch still uses it
		if errors.Is(err, context.DeadlineExceeded) {
			return nil
		}
		return err
	})
}

func largeRecords(t *testing.T, d dialect) {
	s, _ := d.open(t)
	spread(t, 32, 96, func(i int) error {
		w := write(i)
		w.Data = bytes.Repeat([]byte{byte(i)}, []int{10, 40 << 10, 200 << 10}[i%3])
		if err := s.Finish(t.Context(), w); err != nil {
			return err
		}
		held, _, err := s.Claim(t.Context(), write(i))
		assert.True(t, bytes.Equal(w.Data, held.Data), "record %d", i)
		return err
	})
}

func damagedRow(t *testing.T, d dialect) {
	s, db := d.open(t)
	w, ctx := claim(t, s, write(0)), t.Context()
	exec(t, db, `UPDATE idempotency SET owner = $1`, []byte("short"))

	_, err := s.Get(ctx, w.ID)
	require.ErrorIs(t, err, idempotency.ErrRecordUnreadable)
	_, _, err = s.Claim(ctx, w)
	require.ErrorIs(t, err, idempotency.ErrRecordUnreadable)
	require.ErrorIs(t, s.Finish(ctx, w), idempotency.ErrRecordUnreadable)
	page, _, err := s.ListUnfinished(ctx, "", 10)
	require.NoError(t, err)
	assert.Equal(t, []idempotency.Record{{ID: w.ID}}, page)

	_, _, err = s.ListUnfinished(ctx, "nonsense", 10)
	assert.ErrorContains(t, err, "not a cursor")
}

func sweeping(t *testing.T, d dialect) {
	const backlog = 1200
	s, db := d.open(t)
	fill(t, d, db, backlog, -time.Hour)
	spread(t, 32, backlog/2, func(i int) error {
		_, _, err := s.Claim(t.Context(), write(i))
		return err
	})
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Zero(c, scalar[int](t, db, `SELECT count(*) FROM idempotency WHERE done`))
	}, patience, 10*time.Millisecond)
	assert.Equal(t, backlog/2, scalar[int](t, db, `SELECT count(*) FROM idempotency`))
}
