package sqlstore

import "bytes"

// Starting [postgresBatch] costs the server about as much as a commit. So a batch
// of one claim or save first tries a short statement for the usual case, which
// answers with the same columns, or with no row if the case is another. $1 to $5 are
// the id, owner, data, lease and TTL.

const postgresLoneClaim = `
WITH held AS MATERIALIZED (
	SELECT * FROM "idempotency" WHERE id = $1
), written AS (
	INSERT INTO "idempotency" (id, owner, data, done, claimed_at, lease_until, expires_at)
	SELECT $1, $2, $3, false, now, now + $4::bigint * interval '1 millisecond', now + $5::bigint * interval '1 millisecond'
	FROM (` + postgresEnv + `) env WHERE NOT EXISTS (SELECT FROM held)
	ON CONFLICT (id) DO NOTHING RETURNING id
)` + postgresEntrySlot + postgresLoneWritten + `
UNION ALL
SELECT 1, true, true, id, owner, data, done,
	(extract(epoch FROM lease_until - clock_timestamp()) * 1000000)::bigint,
	(extract(epoch FROM clock_timestamp() - claimed_at) * 1000000)::bigint
FROM held WHERE expires_at > clock_timestamp()`

const postgresLoneFinish = `
WITH written AS (
	UPDATE "idempotency" SET done = true, data = $3, claimed_at = now,
		lease_until = now + $4::bigint * interval '1 millisecond', expires_at = now + $5::bigint * interval '1 millisecond'
	FROM (` + postgresEnv + `) env WHERE ctid = (
		SELECT ctid FROM "idempotency" WHERE id = $1 AND owner = $2 AND done IS FALSE AND expires_at > clock_timestamp()
		FOR UPDATE SKIP LOCKED)
	RETURNING id
)` + postgresEntrySlot + postgresLoneWritten

const postgresLoneWritten = `
SELECT 0, false, false, id, NULL::bytea, NULL::bytea, false, 0::bigint, 0::bigint FROM written`

// postgresLoneEntry writes the entry with the time $6, the JSON $7 and the field hashes $8.
const postgresLoneEntry = `, entries AS (
	INSERT INTO "idempotency_journal" (time_us, record_id, entry) SELECT $6::bigint, id, $7::bytea FROM written RETURNING seq
), indexed AS (
	INSERT INTO "idempotency_journal_fields" (seq, field)
	SELECT seq, substring($8::bytea, at, 16) FROM entries, generate_series(1, (SELECT length($8::bytea)), 16) at
)`

// lone returns the short statement for a batch, or "" if there is none.
func (s *sizedSQL) lone(ops []*op) (query string, args []any) {
	o := ops[0]
	var forms writeSQL
	switch {
	case len(ops) > 1:
		return "", nil
	case o.kind == kindClaim:
		forms = s.claim
	case o.kind == kindFinish:
		forms = s.finish
	default:
		return "", nil
	}
	args = []any{o.ID[:], o.Owner[:], o.Data, millis(o.Lease), millis(o.TTL)}
	if e := o.entry; e != nil {
		return forms.withEntries, append(args, e.micros, e.json, bytes.Join(e.fields, nil))
	}
	return forms.plain, args
}
