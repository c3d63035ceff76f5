-- The PostgreSQL schema of package sqlstore, version 1. Apply it in one transaction.

CREATE TABLE "idempotency_schema" (
    version integer PRIMARY KEY
);

CREATE TABLE "idempotency" (
    claimed_at  timestamptz NOT NULL,
    lease_until timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    done        boolean     NOT NULL,
    id          bytea       PRIMARY KEY,
    owner       bytea       NOT NULL,
    data        bytea       NOT NULL
);
CREATE INDEX "idempotency_by_expiry" ON "idempotency" (expires_at);
CREATE INDEX "idempotency_unfinished" ON "idempotency" (id) WHERE NOT done;

CREATE TABLE "idempotency_journal" (
    seq       bigserial PRIMARY KEY,
    time_us   bigint    NOT NULL, -- Unix microseconds
    record_id bytea     NOT NULL,
    entry     bytea     NOT NULL  -- JSON
);
CREATE INDEX "idempotency_journal_by_record" ON "idempotency_journal" (record_id, seq);
CREATE INDEX "idempotency_journal_by_time" ON "idempotency_journal" (time_us, seq);

CREATE TABLE "idempotency_journal_fields" (
    seq   bigint NOT NULL,
    field bytea  NOT NULL, -- a hash of the name and the value
    PRIMARY KEY (field, seq)
);

INSERT INTO "idempotency_schema" (version) VALUES (1);
