package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"time"
)

const (
	sqliteSweepRows = 100 // for one commit of an idle sweep

	// walLimit is the size to which the log is cut when it starts over: four times
	// what SQLite lets it reach between checkpoints, in bytes and in default pages.
	walLimit, walLimitPages = "16777216", 4096
)

// sweepAll does what otherwise only writes bring about: it deletes the expired rows,
// and shrinks a log that grew during a long read. What meets a lock waits for the next call.
func (s *SQLite) sweepAll() error {
	var err error
	for more := true; more && err == nil; {
		start := time.Now()
		if more, err = s.sweep(); more {
			time.Sleep(time.Since(start)) // other writers get at least half of the time
		}
	}
	if err == nil {
		err = s.shrinkLog()
	}
	if !errors.Is(err, errLocked) {
		warnOfSweep(s.logger, err)
	}
	return err
}

func (s *SQLite) sweep() (more bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	err = s.transact(ctx, func(tx sqliteTx) error {
		now, firstExpiry, err := s.clock(tx)
		if more = err == nil && firstExpiry <= now; more {
			_, err = tx.exec(s.sweepSQL, now, sqliteSweepRows)
		}
		return err
	})
	return more, err
}

func (s *SQLite) shrinkLog() error {
	ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
	defer cancel()
	return s.with(ctx, func(conn *sql.Conn) error {
		if _, err := conn.ExecContext(ctx, sqliteSettings); err != nil {
			return err
		}
		// The passive checkpoint does the copying, since the other holds up writers.
		var busy, pages, copied int
		err := conn.QueryRowContext(ctx, `PRAGMA main.wal_checkpoint(PASSIVE)`).Scan(&busy, &pages, &copied)
		if err == nil && pages > walLimitPages && copied == pages {
			_, err = conn.ExecContext(ctx, `PRAGMA main.wal_checkpoint(TRUNCATE)`)
		}
		return err
	})
}
