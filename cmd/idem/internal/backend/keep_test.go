package backend_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

func TestEntriesGoOnceTheyAreOlderThanJournalKeep(t *testing.T) {
	for _, journal := range []string{"file:j", "sqlite:j"} {
		t.Chdir(t.TempDir())
		synctest.Test(t, func(t *testing.T) {
			b, err := open(t, backend.Options{Store: "memory", Journal: journal, JournalKeep: 24 * time.Hour})
			require.NoError(t, err)
			e := journaltest.Entry(0)
			e.Time = time.Now()
			journaltest.Append(t, b.Journal, e)
			time.Sleep(23*time.Hour + time.Minute)
			assert.Len(t, journaltest.Search(t, b.Journal, idempotency.Query{}), 1)
			time.Sleep(3 * time.Hour)
			assert.Empty(t, journaltest.Search(t, b.Journal, idempotency.Query{}))
		})
	}
}
