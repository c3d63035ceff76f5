package sqlstore

import (
	"context"
	"database/sql"
	"encoding/hex"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	maxEntryBytes  = 1 << 20
	maxUnconfirmed = 1 << 16
	maxPageRows    = 1000
	maxPageBytes   = 4 << 20
)

// A search walks one index in the order of seq and leaves every other condition
// to [idempotency.Query.Match]. Given those too, a planner without statistics
// would sort all that remains for each page.
const (
	journalEnd = `SELECT 1, coalesce(max(seq), 0) FROM "idempotency_journal"`
	// The sums stop a planner from walking the primary key until a time matches.
	journalSpan = `SELECT coalesce(min(seq + 0), 1), coalesce(max(seq + 0), 0) FROM "idempotency_journal" WHERE time_us >= $1 AND time_us <= $2`

	journalHas = `SELECT count(*) > 0 FROM "idempotency_journal" WHERE time_us = $1 AND entry = $2`

	journalPage     = `SELECT seq, entry FROM "idempotency_journal" WHERE seq >= $1 ORDER BY seq LIMIT $2`
	journalByRecord = `SELECT seq, entry FROM "idempotency_journal" WHERE record_id = $1 AND seq >= $2 ORDER BY seq LIMIT $3`
	journalByPrefix = `SELECT seq, entry FROM "idempotency_journal" WHERE record_id >= $1 AND record_id <= $2 AND seq + 0 >= $3 ORDER BY seq + 0 LIMIT $4`
	journalByField  = `
SELECT f.seq, (SELECT entry FROM "idempotency_journal" j WHERE j.seq = f.seq)
FROM (SELECT seq FROM "idempotency_journal_fields" WHERE field = $1 AND seq >= $2 ORDER BY seq LIMIT $3) f ORDER BY f.seq`
	journalCount = `SELECT count(*) FROM (SELECT seq FROM "idempotency_journal_fields" WHERE field = $1 AND seq >= $2 ORDER BY seq LIMIT 10000) f`
)

// journal implements [idempotency.Journal]. Entries are in the order in which
// they were appended, which no clock can disturb.
type journal struct {
	database
	table   table
	entries group[*entry]
	// remove deletes entries, given their numbers and fields, in one commit.
	remove func(context.Context, []*entry) error

	unconfirmed       unconfirmed
	attachPausedUntil atomic.Pointer[time.Time]
}

// An entry is an [idempotency.Entry] on its way through a batch.
type entry struct {
	itemStatus
	micros int64
	id     idempotency.ID
	json   []byte
	fields [][]byte
	seq    int64 // on PostgreSQL, once it is reserved
}

func newEntry(e idempotency.Entry) (*entry, error) {
	text, err := encodeEntry(e)
	if err != nil {
		return nil, fmt.Errorf("sqlstore: encoding a journal entry: %w", err)
	}
	if len(text) > maxEntryBytes {
		return nil, fmt.Errorf("sqlstore: the journal entry takes %d bytes, and the limit is %d", len(text), maxEntryBytes)
	}
	return &entry{micros: e.Time.UnixMicro(), id: e.ID, json: text, fields: indexKeys(e)}, nil
}

func (e *entry) size() int { return len(e.json) + fieldHashBytes*len(e.fields) }

// Append first looks for an entry whose earlier write may have been committed.
func (j *journal) Append(ctx context.Context, e idempotency.Entry) error {
	it, err := newEntry(e)
	if err != nil {
		return err
	}
	stored := false
	if j.unconfirmed.take(it) {
		err = j.read(ctx, func(conn *sql.Conn) error {
			return conn.QueryRowContext(ctx, j.table.sql(journalHas), it.micros, it.json).Scan(&stored)
		})
	}
	if err == nil && !stored {
		err = j.entries.do(ctx, it, it.size())
	}
	if err != nil {
		j.unconfirmed.add(it)
		return j.explain(err)
	}
	return nil
}

// unconfirmed remembers the entries that may or may not be stored. When it is full it
// starts over, at the price that an entry may be stored twice.
type unconfirmed struct {
	mu      sync.Mutex
	entries map[entryKey]bool
}

type entryKey struct {
	id     idempotency.ID
	micros int64
}

func (d *unconfirmed) add(e *entry) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.entries == nil || len(d.entries) == maxUnconfirmed {
		d.entries = map[entryKey]bool{}
	}
	d.entries[entryKey{e.id, e.micros}] = true
}

// take forgets e, and reports whether it was in doubt.
func (d *unconfirmed) take(e *entry) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := entryKey{e.id, e.micros}
	found := d.entries[key]
	delete(d.entries, key)
	return found
}

func (j *journal) Search(ctx context.Context, q idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	return func(yield func(idempotency.Entry, error) bool) {
		if err := j.search(ctx, q, func(e idempotency.Entry) bool { return yield(e, nil) }); err != nil {
			yield(idempotency.Entry{}, j.explain(err))
		}
	}
}

func (j *journal) search(ctx context.Context, q idempotency.Query, yield func(idempotency.Entry) bool) error {
	var c cursor
	if err := j.read(ctx, func(conn *sql.Conn) error { return c.open(ctx, conn, j.table, q) }); err != nil {
		return err
	}
	for c.next <= c.last {
		var page []storedEntry
		if err := j.read(ctx, func(conn *sql.Conn) (err error) { page, err = c.page(ctx, conn); return err }); err != nil {
			return err
		}
		for _, stored := range page {
			if err := ctx.Err(); err != nil {
				return err
			}
			if stored.json == nil { // it was pruned, and its fields not yet
				continue
			}
			e, err := decodeEntry(stored.json)
			if err != nil {
				return fmt.Errorf("the journal entry with seq %d is damaged: %w", stored.seq, err)
			}
			if q.Match(e) && !yield(e) {
				return nil
			}
		}
	}
	return nil
}

// A cursor is a search's place. Its end is fixed at the start, so that a search
// ends however fast entries come.
type cursor struct {
	query      string
	key        []any // the query's arguments before the seq and the limit
	next, last int64
	limit      int
}

type storedEntry struct {
	seq  int64
	json []byte
}

func (c *cursor) open(ctx context.Context, conn *sql.Conn, t table, q idempotency.Query) error {
	*c = cursor{query: t.sql(journalPage), limit: maxPageRows}
	span, times := journalEnd, []any(nil)
	if q.ID.IsZero() && (!q.Since.IsZero() || !q.Until.IsZero()) {
		span, times = journalSpan, []any{micros(q.Since, math.MinInt64), micros(q.Until, math.MaxInt64)}
	}
	if err := conn.QueryRowContext(ctx, t.sql(span), times...).Scan(&c.next, &c.last); err != nil {
		return err
	}
	if !q.ID.IsZero() {
		c.query, c.key = t.sql(journalByRecord), []any{q.ID[:]}
		return nil
	}
	if first, last, ok := idRange(q.IDPrefix); ok {
		c.query, c.key = t.sql(journalByPrefix), []any{first[:], last[:]}
		return nil
	}
	fewest, keys := math.MaxInt, queryKeys(q)
	for _, field := range keys {
		var n int
		if len(keys) > 1 {
			if err := conn.QueryRowContext(ctx, t.sql(journalCount), field, c.next).Scan(&n); err != nil {
				return err
			}
		}
		if n < fewest {
			fewest, c.query, c.key = n, t.sql(journalByField), []any{field}
		}
	}
	return nil
}

// idRange returns the first and the last id that start with a prefix.
func idRange(prefix string) (first, last idempotency.ID, ok bool) {
	missing := max(hex.EncodedLen(len(first))-len(prefix), 0)
	first, err := idempotency.ParseID(prefix + strings.Repeat("0", missing))
	last, _ = idempotency.ParseID(prefix + strings.Repeat("f", missing))
	return first, last, err == nil && prefix != ""
}

// micros returns a bound of a search. An entry's year is from 0 to 9999.
func micros(t time.Time, unset int64) int64 {
	switch {
	case t.IsZero():
		return unset
	case t.Year() < -1:
		return math.MinInt64
	case t.Year() > 10000:
		return math.MaxInt64
	}
	return t.UnixMicro()
}

// page returns the next entries, and moves past them.
func (c *cursor) page(ctx context.Context, conn *sql.Conn) (page []storedEntry, err error) {
	size := 0
	err = each(ctx, conn, c.query, append(slices.Clip(c.key), c.next, c.limit), func(rows *sql.Rows) error {
		var e storedEntry
		if err := rows.Scan(&e.seq, &e.json); err != nil {
			return err
		}
		if e.seq > c.last {
			return errEnough
		}
		page = append(page, e)
		if size += len(e.json); size >= maxPageBytes {
			return errEnough
		}
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case len(page) < c.limit && size < maxPageBytes:
		c.next = c.last + 1
	default:
		// A driver reads the rows that we leave, so large entries get short pages.
		c.next, c.limit = page[len(page)-1].seq+1, min(2*len(page), maxPageRows)
	}
	return page, nil
}
