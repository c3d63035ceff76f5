package sqlstore

import (
	"context"
	"database/sql"
	"errors"
)

// postgresReserve selects $1 unused numbers for journal entries.
const postgresReserve = `
WITH env AS MATERIALIZED (
	SELECT pg_get_serial_sequence('"idempotency_journal"', 'seq')::regclass AS counter, ` + postgresDurable + `
)
SELECT nextval(counter) FROM env, generate_series(1, (SELECT $1::int))`

// postgresAppend writes the journal entries whose numbers are still free, and
// selects how many those were. $1 has each one's record id, JSON and field hashes,
// end to end.
const postgresAppend = `
WITH env AS MATERIALIZED (
	SELECT ` + postgresDurable + `
), e AS MATERIALIZED (
	SELECT a.* FROM env, unnest((SELECT $2::int[]), (SELECT $3::int[]), (SELECT $4::int[]), (SELECT $5::bigint[]), (SELECT $6::bigint[]))
		AS a(at, size, fields, time_us, seq)
), entries AS (
	INSERT INTO "idempotency_journal" (seq, time_us, record_id, entry)
	SELECT seq, time_us, substring($1::bytea, at, 16), substring($1::bytea, at + 16, size) FROM e
	ON CONFLICT (seq) DO NOTHING RETURNING seq
), indexed AS (
	INSERT INTO "idempotency_journal_fields" (seq, field)
	SELECT seq, substring($1::bytea, at + size + 16 * i, 16) FROM e JOIN entries USING (seq), generate_series(1, fields) i
)
SELECT count(*) FROM entries`

const postgresHasEntry = `SELECT EXISTS (SELECT FROM "idempotency_journal" WHERE seq = $1 AND entry = $2)`

var errSeqTaken = errors.New("another journal entry has the number that the sequence gave to this one: " +
	"the sequence is behind its table, as after a failover or an import")

// append gives each entry its number before it sends it. However often it is then
// sent, and in whatever order the copies arrive, the primary key admits one.
func (p *Postgres) append(ctx context.Context, entries []*entry) error {
	return postgresLocked(p.pool.with(ctx, func(conn *sql.Conn) error {
		if err := p.reserve(ctx, conn, entries); err != nil {
			return err
		}
		var written int
		err := conn.QueryRowContext(ctx, p.appendSQL, postgresAppendArgs(entries)...).Scan(&written)
		if err != nil || written == len(entries) {
			return err
		}
		for _, e := range entries {
			var stored bool
			if err := conn.QueryRowContext(ctx, p.table.sql(postgresHasEntry), e.seq, e.json).Scan(&stored); err != nil {
				return err
			}
			if !stored {
				e.err = errSeqTaken
			}
		}
		return nil
	}))
}

// reserve numbers the entries that have no number yet.
func (p *Postgres) reserve(ctx context.Context, conn *sql.Conn, entries []*entry) error {
	var fresh []*entry
	for _, e := range entries {
		if e.seq == 0 {
			fresh = append(fresh, e)
		}
	}
	if len(fresh) == 0 {
		return nil
	}
	return each(ctx, conn, p.reserveSQL, []any{len(fresh)}, func(rows *sql.Rows) error {
		e := fresh[0]
		fresh = fresh[1:]
		return rows.Scan(&e.seq)
	})
}

func postgresAppendArgs(entries []*entry) []any {
	var (
		blob                               []byte
		starts, sizes, counts, times, seqs array
	)
	for _, e := range entries {
		starts.add(int64(len(blob) + 1))
		sizes.add(int64(len(e.json)))
		counts.add(int64(len(e.fields)))
		times.add(e.micros)
		seqs.add(e.seq)
		blob = append(append(blob, e.id[:]...), e.json...)
		for _, field := range e.fields {
			blob = append(blob, field...)
		}
	}
	return []any{blob, starts.String(), sizes.String(), counts.String(), times.String(), seqs.String()}
}

// postgresRemove deletes the entries numbered $1, and the rows of the index whose
// hashes are end to end in $2 and whose numbers are $3. LIMIT 1 keeps each look-up
// an index probe.
const postgresRemove = `
WITH unindexed AS (
	DELETE FROM "idempotency_journal_fields" WHERE ctid = ANY (ARRAY(
		SELECT (SELECT ctid FROM "idempotency_journal_fields" f WHERE f.field = substring($2::bytea, 16 * a.n::int - 15, 16) AND f.seq = a.seq LIMIT 1)
		FROM unnest($3::bigint[]) WITH ORDINALITY AS a(seq, n)))
)
DELETE FROM "idempotency_journal" WHERE seq = ANY ($1::bigint[])`

func (p *Postgres) remove(ctx context.Context, entries []*entry) error {
	var (
		seqs, fieldSeqs array
		hashes          = []byte{}
	)
	for _, e := range entries {
		seqs.add(e.seq)
		for _, field := range e.fields {
			fieldSeqs.add(e.seq)
			hashes = append(hashes, field...)
		}
	}
	return postgresLocked(p.pool.with(ctx, func(conn *sql.Conn) error {
		_, err := conn.ExecContext(ctx, p.table.sql(postgresRemove), seqs.String(), hashes, fieldSeqs.String())
		return err
	}))
}
