package sqlstore_test

import (
	"context"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func attach(ctx context.Context, s store, e idempotency.Entry) (context.Context, func() bool) {
	return s.Journal().(idempotency.StoreJournal).Attach(ctx, e)
}

func entryFor(w idempotency.Write, n int) idempotency.Entry {
	e := journaltest.Entry(n)
	e.ID, e.Fields = w.ID, fields{"n": strconv.Itoa(n), "tenant": "acme"}
	if n%3 == 0 {
		e.Fields = nil
	}
	return e
}

func attachedToWinners(t *testing.T, d dialect) {
	const keys, rivals = 40, 3
	for _, goroutines := range []int{1, 32} {
		s, _ := d.open(t)
		var want [keys][]idempotency.Entry
		spread(t, goroutines, keys*rivals, func(i int) error {
			w := write(i / rivals)
			w.Owner[1] = byte(i % rivals)
			started, ran := entryFor(w, 2*i), entryFor(w, 2*i+1)
			ctx, written := attach(t.Context(), s, started)
			_, claimed, err := s.Claim(ctx, w)
			if assert.Equal(t, claimed, written()); !claimed {
				return err
			}
			want[i/rivals] = []idempotency.Entry{started, ran}
			ctx, written = attach(t.Context(), s, ran)
			err = s.Finish(ctx, w)
			assert.True(t, written())
			return err
		})
		for i, entries := range want {
			assert.Equal(t, entries, journaltest.Search(t, s.Journal(), idempotency.Query{ID: write(i).ID}))
			for _, e := range entries {
				if e.Fields != nil {
					assert.Equal(t, []idempotency.Entry{e}, journaltest.Search(t, s.Journal(), idempotency.Query{Fields: e.Fields}))
				}
			}
		}
	}
}

func attachedToNoOtherWrite(t *testing.T, d dialect) {
	s, _ := d.open(t)
	other, _ := d.open(t)
	w := claim(t, s, write(0))
	ctx, written := attach(t.Context(), s, entryFor(w, 0))
	require.NoError(t, firstRun(ctx, other, w))
	require.NoError(t, firstRun(ctx, s, write(1)))
	require.NoError(t, s.Renew(ctx, w))
	assert.False(t, written())
	require.NoError(t, s.Finish(ctx, w), "the offer has ended")

	w.Owner[1]++
	ctx, written = attach(t.Context(), s, entryFor(w, 0))
	require.ErrorIs(t, s.Finish(ctx, w), idempotency.ErrNotOwner)
	assert.False(t, written())
	assert.Empty(t, journaltest.Search(t, s.Journal(), idempotency.Query{}))
	assert.Empty(t, journaltest.Search(t, other.Journal(), idempotency.Query{}))
}

func attachmentRefused(t *testing.T, d dialect) {
	s, db := d.open(t)
	w := claim(t, s, write(0))
	exec(t, db, `DROP TABLE idempotency_journal_fields`)
	ctx, written := attach(t.Context(), s, entryFor(w, 1))
	require.NoError(t, s.Finish(ctx, w))
	assert.False(t, written())
	assert.Equal(t, 1, scalar[int](t, db, `SELECT count(*) FROM idempotency WHERE done`))
	assert.Zero(t, scalar[int](t, db, `SELECT count(*) FROM idempotency_journal`))
}

func TestPostgresSaysWhatWasSent(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t)
	proxy := testenv.NewFaultProxy(t, server.Addr)
	d := dialect{driver: "pgx"}
	db := d.connect(t, strings.Replace(server.URL, server.Addr, proxy.Addr, 1))
	s, w := d.on(t, db), write(0)

	e := entryFor(w, 1)
	ctx, written := attach(t.Context(), s, e)
	dropped := proxy.DropReply(string(w.Data))
	_, _, err := s.Claim(ctx, w)
	<-dropped
	require.Error(t, err)
	require.NotErrorIs(t, err, effect.ErrNotSent)
	require.False(t, written())
	journaltest.Append(t, s.Journal(), e)
	assert.Len(t, journaltest.Search(t, s.Journal(), idempotency.Query{}), 1, "the entry whose reply was lost is stored once")

	db.SetMaxIdleConns(0)
	proxy.Down()
	_, _, err = s.Claim(t.Context(), write(1))
	assert.ErrorIs(t, err, effect.ErrNotSent)
}
