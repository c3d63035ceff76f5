package storetest_test

import (
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

func TestMemoryStorePassesInRealTime(t *testing.T) {
	storetest.Run(t, func(*testing.T) storetest.Subject {
		return storetest.Subject{Store: idempotency.NewMemoryStore(idempotency.MemoryConfig{})}
	})
}
