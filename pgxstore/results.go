package pgxstore

// pgx reads a statement's results as they are asked for. These types keep that off a
// connection that has gone back to the pool, and let the store see the errors.

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/internal/storage/sqltx"
)

type row struct {
	pgx.Row
	lender sqltx.Lender
	done   context.CancelFunc
	err    error
}

func (r *row) Scan(dest ...any) error {
	defer r.done()
	if r.err != nil {
		return r.err
	}
	return use(r.lender, func() error { return r.Row.Scan(dest...) })
}

type rows struct {
	pgx.Rows
	lender sqltx.Lender
	done   context.CancelFunc
	err    error
	closed bool
}

// openRows returns rows also with an error, as pgx does.
func openRows(lender sqltx.Lender, use func(func() error) error, done context.CancelFunc, query func() (pgx.Rows, error)) (pgx.Rows, error) {
	r := &rows{Rows: pgx.RowsFromResultReader(nil, &pgconn.ResultReader{}), lender: lender, done: done}
	if r.err = use(func() (err error) { r.Rows, err = query(); return err }); r.err != nil {
		r.closed = true
		done()
	}
	return r, r.err
}

func (r *rows) Next() (more bool) {
	if r.closed {
		return false
	}
	if r.err = use(r.lender, func() error { more = r.Rows.Next(); return r.Rows.Err() }); !more {
		r.Close()
	}
	return more
}

// Scan and Values close the rows if they fail, which reads from the connection.

func (r *rows) Scan(dest ...any) error {
	if r.err != nil {
		return r.err
	}
	return use(r.lender, func() error { return r.Rows.Scan(dest...) })
}

func (r *rows) Values() (values []any, err error) {
	if r.err != nil {
		return nil, r.err
	}
	err = use(r.lender, func() error { values, err = r.Rows.Values(); return err })
	return values, err
}

func (r *rows) Close() {
	if !r.closed {
		r.closed = true
		r.err = cmp.Or(r.err, use(r.lender, func() error { r.Rows.Close(); return r.Rows.Err() }))
		r.done()
	}
}

func (r *rows) Err() error { return cmp.Or(r.err, r.Rows.Err()) }

// batchResults does not embed results: a method that pgx adds must fail to compile,
// not reach the connection unchecked.
type batchResults struct {
	results pgx.BatchResults
	lender  sqltx.Lender
	done    context.CancelFunc
	err     error
}

func (b *batchResults) use(f func() error) error {
	if b.err != nil {
		return b.err
	}
	return use(b.lender, f)
}

func (b *batchResults) Exec() (tag pgconn.CommandTag, err error) {
	err = b.use(func() error { tag, err = b.results.Exec(); return err })
	return tag, err
}

func (b *batchResults) Query() (pgx.Rows, error) {
	return openRows(b.lender, b.use, func() {}, func() (pgx.Rows, error) { return b.results.Query() })
}

func (b *batchResults) QueryRow() pgx.Row {
	r := &row{lender: b.lender, done: func() {}}
	r.err = b.use(func() error { r.Row = b.results.QueryRow(); return nil })
	return r
}

// Tx returns nil, as SendBatch refuses a batch that begins a transaction.
func (b *batchResults) Tx() pgx.Tx { return nil }

func (b *batchResults) Close() error {
	defer b.done()
	return b.use(func() error { return b.results.Close() })
}
