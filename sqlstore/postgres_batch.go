package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"strconv"

	"github.com/idempotency/idempotency"
)

// postgresDurable makes a commit wait for the disk, and leaves alone a setting
// that waits for more.
const postgresDurable = `CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END`

const postgresEnv = `SELECT clock_timestamp() AS now, set_config('lock_timeout', '100ms', true), ` + postgresDurable

// postgresEntrySlot marks where a statement takes the part that writes journal entries.
const postgresEntrySlot = ` /* entries */`

// postgresBatch applies a batch of ops in one statement, so that no lock waits
// on this process. $1 has each op's id, owner, expected owner and data, end to
// end, and the arrays have the rest. After the data of a Replace comes the hash of
// the data that it expects. Its kind is 7 to 10: see [op.postgresKind].
//
// Each op is judged on the statement's snapshot. One that need not write takes
// no lock, and comes back with its number and the row that it saw. Of the others
// the first for each id is tried, and its id comes back if it was written. It is
// not if the row is locked or has changed since the snapshot.
//
// Only an insert can wait, for a row that is newer than the snapshot. Inserts go
// first and in id order, so batches cannot deadlock.
//
// Rows are sent before the commit, and a client that does not read them would
// hold it up. So a batch that writes returns no more data than a socket buffers.
//
// The subselects hide the arrays' length from the planner, which then keeps one
// plan for every batch. LIMIT 1 keeps each look-up an index probe.
const postgresBatch = `
WITH env AS MATERIALIZED (
	` + postgresEnv + `
), op AS MATERIALIZED (
	SELECT o.*, r.version, r.owner AS held_by, r.done, r.claimed_at, r.lease_until, r.expires_at,
		CASE WHEN o.kind NOT BETWEEN 2 AND 6 THEN r.data ELSE '' END AS held_data,
		coalesce(r.expires_at > o.now, false) AS live,
		CASE
			WHEN o.kind = 0 THEN 'none'
			WHEN o.kind >= 7 THEN CASE
				WHEN r.owner = o.owner AND r.done = (o.kind IN (8, 10)) AND r.data = substring($1::bytea, o.at + 48, o.size) THEN 'none'
				WHEN r.owner = o.expected AND r.done = (o.kind >= 9) AND (r.done OR r.lease_until <= o.now) AND r.expires_at > o.now
					AND sha256(r.data) = substring($1::bytea, o.at + 48 + o.size, 32) THEN 'update'
				ELSE 'none' END
			WHEN o.kind IN (1, 3) AND r.owner IS NULL THEN 'insert'
			WHEN o.kind IN (1, 3) AND r.expires_at <= o.now THEN 'update'
			WHEN o.kind = 1 OR r.owner IS DISTINCT FROM o.expected OR r.done <> (o.kind = 6) THEN 'none'
			WHEN o.kind IN (5, 6) THEN 'delete'
			WHEN r.expires_at <= o.now THEN 'none'
			WHEN o.kind = 4 AND (r.lease_until > o.now OR r.owner = o.owner) THEN 'none'
			ELSE 'update'
		END AS action
	FROM (
		SELECT a.*, env.now, substring($1::bytea, a.at, 16) AS id,
			substring($1::bytea, a.at + 16, 16) AS owner, substring($1::bytea, a.at + 32, 16) AS expected
		FROM env, unnest((SELECT $2::int[]), (SELECT $3::int[]), (SELECT $4::int[]), (SELECT $5::bigint[]), (SELECT $6::bigint[]))
			WITH ORDINALITY AS a(kind, at, size, lease, ttl, n)
		OFFSET 0
	) o LEFT JOIN LATERAL (SELECT xmin AS version, * FROM "idempotency" WHERE id = o.id LIMIT 1) r ON true
), change AS MATERIALIZED (
	SELECT DISTINCT ON (id) id, n, action, version, owner, kind IN (3, 8, 10) AS done,
		substring($1::bytea, at + 48, size) AS data,
		CASE WHEN kind IN (2, 7) THEN claimed_at ELSE now END AS claimed_at,
		now + lease * interval '1 millisecond' AS lease_until,
		greatest(now + ttl * interval '1 millisecond', CASE WHEN kind IN (7, 9, 10) THEN expires_at END) AS expires_at
	FROM op WHERE action <> 'none' ORDER BY id, n
), inserted AS (
	INSERT INTO "idempotency" (id, owner, data, done, claimed_at, lease_until, expires_at)
	SELECT id, owner, data, done, claimed_at, lease_until, expires_at FROM change WHERE action = 'insert' ORDER BY id
	ON CONFLICT (id) DO NOTHING RETURNING id
), locked AS MATERIALIZED (
	SELECT c.*, r.place FROM change c, LATERAL (
		SELECT ctid AS place FROM "idempotency" WHERE id = c.id AND xmin = c.version LIMIT 1 FOR UPDATE SKIP LOCKED
	) r WHERE c.action <> 'insert' AND (SELECT count(*) FROM inserted) >= 0
), updated AS (
	UPDATE "idempotency" r SET owner = c.owner, data = c.data, done = c.done,
		claimed_at = c.claimed_at, lease_until = c.lease_until, expires_at = c.expires_at
	FROM locked c WHERE c.action = 'update' AND r.ctid = c.place RETURNING r.id
), deleted AS (
	DELETE FROM "idempotency" r USING locked c WHERE c.action = 'delete' AND r.ctid = c.place RETURNING r.id
)` + postgresEntrySlot + `
SELECT n, live, fits, id, held_by, CASE WHEN fits AND live THEN held_data END, coalesce(done, false),
	coalesce(extract(epoch FROM lease_until - now) * 1000000, 0)::bigint,
	coalesce(extract(epoch FROM now - claimed_at) * 1000000, 0)::bigint
FROM (
	SELECT *, NOT live OR kind BETWEEN 2 AND 6 OR cardinality($2::int[]) = 1 OR sum(length(held_data)) OVER (ROWS UNBOUNDED PRECEDING)
		<= CASE WHEN EXISTS (SELECT FROM change) THEN 65536 ELSE 8388608 END AS fits
	FROM op WHERE action = 'none'
) unchanged
UNION ALL
SELECT 0, false, false, id, NULL, NULL, false, 0, 0 FROM (TABLE inserted UNION ALL TABLE updated UNION ALL TABLE deleted) written`

// postgresBatchEntries writes the entries of the ops that wrote. $7 to $12 are as
// the arguments of [postgresAppend], with each op's number in place of the entry's.
const postgresBatchEntries = `, e AS MATERIALIZED (
	SELECT a.*, nextval((SELECT pg_get_serial_sequence('"idempotency_journal"', 'seq')::regclass)) AS seq
	FROM unnest((SELECT $8::int[]), (SELECT $9::int[]), (SELECT $10::int[]), (SELECT $11::bigint[]), (SELECT $12::bigint[]))
		AS a(at, size, fields, time_us, n)
	WHERE n = ANY (ARRAY(SELECT n FROM change WHERE id = ANY (ARRAY(TABLE inserted UNION ALL TABLE updated))))
), entries AS (
	INSERT INTO "idempotency_journal" (seq, time_us, record_id, entry)
	SELECT seq, time_us, substring($7::bytea, at, 16), substring($7::bytea, at + 16, size) FROM e
), indexed AS (
	INSERT INTO "idempotency_journal_fields" (seq, field)
	SELECT seq, substring($7::bytea, at + size + 16 * i, 16) FROM e, generate_series(1, fields) i
)`

// postgresConfirm locks a row, which writes to the log. So its commit waits until
// all earlier ones are on disk and on the synchronous standbys.
const postgresConfirm = `SELECT ` + postgresDurable + ` FROM "idempotency" WHERE id = $1 AND owner = $2 FOR KEY SHARE`

const postgresList = `
SELECT id, owner, data, done,
	(extract(epoch FROM lease_until - clock_timestamp()) * 1000000)::bigint,
	(extract(epoch FROM clock_timestamp() - claimed_at) * 1000000)::bigint
FROM "idempotency" WHERE NOT done AND id >= $1 AND expires_at > clock_timestamp() ORDER BY id LIMIT $2`

func postgresBatchArgs(ops []*op) []any {
	size := 0
	for _, o := range ops {
		size += len(o.ID) + 2*len(o.Owner) + len(o.Data)
	}
	blob := make([]byte, 0, size)
	var kinds, starts, sizes, leases, ttls array
	for _, o := range ops {
		kinds.add(o.postgresKind())
		starts.add(int64(len(blob) + 1))
		sizes.add(int64(len(o.Data)))
		leases.add(millis(o.Lease))
		ttls.add(millis(o.TTL))
		blob = append(append(append(append(blob, o.ID[:]...), o.Owner[:]...), o.from[:]...), o.Data...)
		if o.swap != nil {
			blob = append(blob, o.swap.oldSum[:]...)
		}
	}
	return []any{blob, kinds.String(), starts.String(), sizes.String(), leases.String(), ttls.String()}
}

// postgresKind is the op's kind in [postgresBatch], where a Replace has four:
//
//	7   unfinished to unfinished     9   done to unfinished
//	8   unfinished to done           10  done to done
func (o *op) postgresKind() int64 {
	n := int64(o.kind)
	if o.swap != nil && o.swap.done {
		n++
	}
	if o.swap != nil && o.swap.oldDone {
		n += 2
	}
	return n
}

// full returns the statement that serves any batch.
func (s *sizedSQL) full(ops []*op) (query string, args []any) {
	var entries []*entry
	for i, o := range ops {
		if e := o.entry; e != nil {
			entries = append(entries, &entry{micros: e.micros, id: e.id, json: e.json, fields: e.fields, seq: int64(i + 1)})
		}
	}
	if entries == nil {
		return s.batch.plain, postgresBatchArgs(ops)
	}
	return s.batch.withEntries, append(postgresBatchArgs(ops), postgresAppendArgs(entries)...)
}

func (p *Postgres) apply(ctx context.Context, ops []*op) error {
	written := make(map[idempotency.ID]bool, len(ops))
	err := p.pool.with(ctx, func(conn *sql.Conn) error {
		clear(written)
		for _, o := range ops {
			o.err, o.sent = errLocked, true
		}
		var (
			n                    int
			live, fits, answered bool
			found                row
		)
		columns := append([]any{&n, &live, &fits}, found.columns()...)
		scan := func(rows *sql.Rows) error {
			answered = true
			switch err := rows.Scan(columns...); {
			case err != nil:
				return err
			case n == 0:
				written[idempotency.ID(found.id)] = true
			case !live:
				ops[n-1].leave(nil)
			case !fits:
				ops[n-1].err = errAlone
			default:
				ops[n-1].leave(&found)
			}
			return nil
		}
		statements := p.sized.Load()
		if query, args := statements.lone(ops); query != "" {
			if err := each(ctx, conn, query, args, scan); err != nil || answered {
				return err
			}
		}
		query, args := statements.full(ops)
		return each(ctx, conn, query, args, scan)
	})
	if err != nil {
		return postgresLocked(err)
	}
	if len(written) > 0 {
		// A commit whose wait for a standby is canceled reports success.
		if err := ctx.Err(); err != nil {
			return err
		}
		p.sweepSoon()
	}
	for _, o := range ops {
		if o.err == errLocked && written[o.ID] { //nolint:errorlint // it was set above
			o.wrote, o.err = true, nil
			delete(written, o.ID)
		}
	}
	return nil
}

// confirm waits until a row that an earlier call wrote is safe. If that call was
// canceled while it waited for a standby, the row may be on this server alone.
func (p *Postgres) confirm(ctx context.Context, w idempotency.Write) error {
	return whileLocked(ctx, func() error {
		return postgresLocked(p.pool.with(ctx, func(conn *sql.Conn) error {
			res, err := conn.ExecContext(ctx, p.table.sql(postgresConfirm), w.ID[:], w.Owner[:])
			if err != nil {
				return err
			}
			n, err := res.RowsAffected()
			if err == nil && n == 0 {
				err = errors.New("the record changed while a repeated write was being confirmed")
			}
			return cmp.Or(err, ctx.Err())
		}))
	})
}

// An array is the text of a PostgreSQL array of integers, which every driver can send.
type array struct{ text []byte }

func (a *array) add(n int64) { a.text = strconv.AppendInt(append(a.text, ','), n, 10) }

func (a *array) String() string { return "{" + string(a.text[min(1, len(a.text)):]) + "}" }
