package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"time"
)

const postgresReadOnly = `current_setting('transaction_read_only')::boolean`

// postgresHangUp ends a read-only session from the server's side. A pool behind
// the handle, such as pgxpool or PgBouncer, would otherwise keep it for the next call.
const postgresHangUp = `SELECT pg_terminate_backend(pg_backend_pid()) WHERE ` + postgresReadOnly

const hangUpTimeout = time.Second

var (
	errStandby  = errors.New("the server is a standby, whose records may be stale: connect to the primary")
	errReadOnly = errors.New("the connection is read-only: connect to the primary, as a role that may write")
)

// isReadOnly reports whether a call was refused, with nothing written, by a
// standby or a demoted primary. A connection stays with such a server even after
// the database's name has moved on.
func isReadOnly(err error) bool {
	return errors.Is(err, errStandby) || errors.Is(err, errReadOnly) || sqlState(err) == "25006" // read_only_sql_transaction
}

// drop closes for good a connection that has failed with cause.
func drop(ctx context.Context, conn *sql.Conn, cause error) {
	if isReadOnly(cause) {
		ctx, cancel := context.WithTimeout(ctx, hangUpTimeout)
		defer cancel()
		_, _ = conn.ExecContext(ctx, postgresHangUp) // it succeeds by failing
	}
	discard(conn)
}

// readPrimary is [pool.with] for statements that only read, which a standby would
// answer. The transaction keeps a pooler from sending the check and f to different servers.
func (p *pool) readPrimary(ctx context.Context, f func(*sql.Conn) error) error {
	return p.with(ctx, func(conn *sql.Conn) error {
		var standby bool
		_, err := conn.ExecContext(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED`)
		if err == nil {
			err = conn.QueryRowContext(ctx, `SELECT pg_is_in_recovery()`).Scan(&standby)
		}
		if standby {
			err = errStandby
		} else if err == nil {
			err = f(conn)
		}
		if _, failure := conn.ExecContext(ctx, `ROLLBACK`); failure != nil && (err == nil || postgresRefused(err)) {
			return driver.ErrBadConn // or it would be kept, with its transaction open
		}
		return err
	})
}
