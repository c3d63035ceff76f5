-- The SQLite schema of package sqlstore, version 1. Apply it in one transaction.

CREATE TABLE "idempotency_schema" (
    version INTEGER PRIMARY KEY
) STRICT;

CREATE TABLE "idempotency" (
    claimed_at  INTEGER NOT NULL, -- Unix milliseconds, as are the next two
    lease_until INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    done        INTEGER NOT NULL,
    id          BLOB    NOT NULL PRIMARY KEY,
    owner       BLOB    NOT NULL,
    data        BLOB    NOT NULL
) STRICT;
CREATE INDEX "idempotency_by_expiry" ON "idempotency" (expires_at);
CREATE INDEX "idempotency_unfinished" ON "idempotency" (id) WHERE NOT done;

CREATE TABLE "idempotency_journal" (
    seq       INTEGER PRIMARY KEY AUTOINCREMENT,
    time_us   INTEGER NOT NULL, -- Unix microseconds
    record_id BLOB    NOT NULL,
    entry     BLOB    NOT NULL  -- JSON
) STRICT;
CREATE INDEX "idempotency_journal_by_record" ON "idempotency_journal" (record_id);
CREATE INDEX "idempotency_journal_by_time" ON "idempotency_journal" (time_us);

CREATE TABLE "idempotency_journal_fields" (
    seq   INTEGER NOT NULL,
    field BLOB    NOT NULL, -- a hash of the name and the value
    PRIMARY KEY (field, seq)
) STRICT, WITHOUT ROWID;

INSERT INTO "idempotency_schema" (version) VALUES (1);
