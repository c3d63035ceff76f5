package sqlstore

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"slices"
)

func warnOfWALReset(ctx context.Context, conn *sql.Conn, logger *slog.Logger) error {
	var version string
	if err := conn.QueryRowContext(ctx, `SELECT sqlite_version()`).Scan(&version); err != nil {
		return err
	}
	if hasWALResetBug(version) {
		logger.WarnContext(ctx, "sqlstore: this SQLite can lose a commit when several connections write to its file, "+
			"and a key could then run again: use a driver with SQLite 3.51.3 or later", slog.String("version", version))
	}
	return nil
}

// hasWALResetBug reports whether a version lacks the fix of sqlite.org/wal.html#walresetbug,
// which two older branches also got.
func hasWALResetBug(version string) bool {
	var major, minor, patch int
	_, _ = fmt.Sscanf(version, "%d.%d.%d", &major, &minor, &patch) // what does not parse counts as old
	backported := minor == 44 && patch >= 6 || minor == 50 && patch >= 7
	return !backported && slices.Compare([]int{major, minor, patch}, []int{3, 51, 3}) < 0
}
