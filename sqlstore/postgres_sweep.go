package sqlstore

import (
	"context"
	"database/sql"
	"math/bits"
	"strconv"
	"strings"
	"time"
)

const (
	sweepRows  = 500
	sweepEvery = time.Second

	// A table of 2^largeTable bytes gets the plans that serve any larger one.
	largeTable = 23
)

var postgresSweep = `
DELETE FROM "idempotency" WHERE ctid = ANY (ARRAY(
	SELECT ctid FROM "idempotency" WHERE expires_at <= statement_timestamp()
	ORDER BY expires_at LIMIT ` + strconv.Itoa(sweepRows) + ` FOR UPDATE SKIP LOCKED))`

const postgresSize = `SELECT pg_relation_size('"idempotency"')`

// sizedSQL has the statements for a table of about one size. A connection keeps a
// statement's plan until the table is next analysed, and a plan made for a nearly
// empty table reads all of it. A new text gets a new plan.
type sizedSQL struct {
	batch, claim, finish writeSQL
	commit, sweep        string
	place, commitInPlace string
}

// A writeSQL is a statement in two forms, so that a store without a journal never names its tables.
type writeSQL struct{ plain, withEntries string }

func (p *Postgres) resize(bytes uint64) {
	class := " -- size " + strconv.Itoa(min(bits.Len64(bytes), largeTable)/2)
	forms := func(statement, entries string) writeSQL {
		return writeSQL{p.table.sql(statement) + class, p.table.sql(strings.Replace(statement, postgresEntrySlot, entries, 1)) + class}
	}
	p.sized.Store(&sizedSQL{
		batch: forms(postgresBatch, postgresBatchEntries),
		claim: forms(postgresLoneClaim, postgresLoneEntry), finish: forms(postgresLoneFinish, postgresLoneEntry),
		commit: p.table.sql(postgresCommit) + class, sweep: p.table.sql(postgresSweep) + class,
		place: p.table.sql(postgresPlace) + class, commitInPlace: p.table.sql(postgresCommitInPlace),
	})
}

// sweepSoon deletes the expired rows in the background, unless that was done a
// moment ago. Since inserts call it and it goes on until none is left, it keeps
// up with them.
func (p *Postgres) sweepSoon() {
	if last := p.lastSweep.Load(); last == nil || time.Since(*last) >= sweepEvery {
		p.lastSweep.Store(new(time.Now()))
		go func() { _ = p.sweepAll() }() // it logs its error
	}
}

// sweepAll deletes the expired rows, unless another call is doing so.
func (p *Postgres) sweepAll() error {
	if p.sweeping.Swap(true) {
		return nil
	}
	defer p.sweeping.Store(false)
	for {
		if n, err := p.sweep(); err != nil || n < sweepRows {
			warnOfSweep(p.logger, err)
			return err
		}
	}
}

func (p *Postgres) sweep() (deleted int64, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	err = p.pool.with(ctx, func(conn *sql.Conn) error {
		var size uint64
		if err := conn.QueryRowContext(ctx, p.table.sql(postgresSize)).Scan(&size); err != nil {
			return err
		}
		p.resize(size)
		res, err := conn.ExecContext(ctx, p.sized.Load().sweep)
		if err == nil {
			deleted, err = res.RowsAffected()
		}
		return err
	})
	return deleted, err
}
