package sqlstore_test

import (
	"database/sql/driver"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	modernc "modernc.org/sqlite"
	lib "modernc.org/sqlite/lib"

	"github.com/idempotency/idempotency/sqlstore"
)

// claimedVersion is what SQLite says of itself, in every test of this package.
var claimedVersion = make(chan string, 1)

func init() {
	modernc.MustRegisterScalarFunction("sqlite_version", 0, func(*modernc.FunctionContext, []driver.Value) (driver.Value, error) {
		select {
		case version := <-claimedVersion:
			return version, nil
		default:
			return lib.SQLITE_VERSION, nil
		}
	})
}

func TestSQLiteThatCanLoseACommitIsWarnedOf(t *testing.T) { // not parallel, for claimedVersion
	for version, warns := range map[string]bool{
		"3.37.0": true, "3.44.5": true, "3.45.1": true, "3.50.6": true, "3.51.2": true,
		"3.44.6": false, "3.50.7": false, "3.51.3": false, "3.53.0": false,
		lib.SQLITE_VERSION: false, // the one in idem
	} {
		var log strings.Builder
		db := sqlite.connect(t, sqlite.newDSN(t))
		claimedVersion <- version
		_, err := sqlstore.NewSQLite(t.Context(), db, sqlstore.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		require.NoError(t, err)
		require.Empty(t, claimedVersion)
		assert.Equal(t, warns, strings.Contains(log.String(), "version="+version), version)
	}
}
