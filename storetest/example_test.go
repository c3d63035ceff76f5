package storetest_test

import (
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

// Put this function in a _test.go file as TestMyStore, with your store in place of the one in memory.
func ExampleRun() {
	_ = func(t *testing.T) {
		storetest.Run(t, func(*testing.T) storetest.Subject {
			return storetest.Subject{Store: idempotency.NewMemoryStore(idempotency.MemoryConfig{})}
		})
	}
}
