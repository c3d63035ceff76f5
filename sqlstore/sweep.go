package sqlstore

import (
	"log/slog"
	"strings"
	"time"
	"weak"
)

const (
	sweepTimeout   = time.Minute // for one statement
	idleSweepEvery = time.Minute
)

// sweepWhileOpen calls sweepAll at every interval, until the store is garbage or its handle is
// closed. Between calls there is only a timer, which does not keep the store alive.
func sweepWhileOpen[S any](store weak.Pointer[S], every time.Duration, sweepAll func(*S) error) {
	time.AfterFunc(every, func() {
		if s := store.Value(); s != nil && !isClosed(sweepAll(s)) {
			sweepWhileOpen(store, every, sweepAll)
		}
	})
}

// isClosed goes by the text, as database/sql does not export the error for a closed handle,
// and this package does not import pgxpool.
func isClosed(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "database is closed") || strings.Contains(err.Error(), "closed pool"))
}

func warnOfSweep(logger *slog.Logger, err error) {
	if err != nil && !isClosed(err) {
		logger.Warn("sqlstore: expired rows could not be deleted", slog.Any("error", err))
	}
}
