package sqlstore_test

import (
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/storetest"
)

func TestPostgres(t *testing.T) {
	t.Parallel()
	runShared(t, postgres(t))
}

func TestSQLite(t *testing.T) {
	t.Parallel()
	runShared(t, sqlite)
}

// runShared checks what both dialects must do.
func runShared(t *testing.T, d dialect) {
	for _, c := range []struct {
		name string
		test func(*testing.T, dialect)
	}{
		{"store contract", storeContract},
		{"journal contract", journalContract},
		{"instances create the schema at once", concurrentCreation},
		{"the plain SQL serves NoMigrate", plainSchema},
		{"a newer schema is refused", newerSchema},
		{"another's table is left alone", foreignTable},
		{"tables of different names share nothing", tableNames},
		{"one connection is enough", oneConnection},
		{"instances with overlapping batches agree", overlappingBatches},
		{"a bad row fails only its caller", badRow},
		{"a caller that leaves fails nobody else", cancelledCallers},
		{"large records cross among small ones", largeRecords},
		{"a damaged row is an error and stays", damagedRow},
		{"deleting keeps up with inserts", sweeping},
		{"an idle store deletes expired rows", idleSweeping},
		{"an entry shares the commit of a write that wins", attachedToWinners},
		{"an entry shares no other commit", attachedToNoOtherWrite},
		{"a save whose entry is refused goes alone", attachmentRefused},
		{"queries use their indexes", plans},
		{"the journal takes any bytes", journalBytes},
		{"a verdict is stored as it is, and read in its earlier spelling too", journalVerdicts},
		{"a search crosses pages", journalPages},
		{"losses are found by an index", journalLosses},
		{"the journal outlives records and can be pruned", journalPruning},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(t, d) })
	}
}

func storeContract(t *testing.T, d dialect) {
	storetest.Run(t, func(t *testing.T) storetest.Subject {
		s, _ := d.open(t)
		return storetest.Subject{Store: s}
	})
}

func journalContract(t *testing.T, d dialect) {
	journaltest.Run(t, func(t *testing.T) idempotency.Journal {
		s, _ := d.open(t)
		return s.Journal()
	})
}
