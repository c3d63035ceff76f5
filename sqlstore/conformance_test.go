package sqlstore_test

import (
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/journaltest"
	"github.com/idempotency/idempotency/storetest"
)

func TestPostgres(t *testing.T) { t.Parallel(); runShared(t, postgres(t)) }

func TestSQLite(t *testing.T) { t.Parallel(); runShared(t, sqlite) }

// runShared checks what both dialects must do.
func runShared(t *testing.T, d dialect) {
	for _, c := range []struct {
		name string
		test func(*testing.T, dialect)
	}{
		{"store contract", storeContract},
		{"journal contract", journalContract},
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
