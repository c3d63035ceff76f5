package command

import "github.com/idempotency/idempotency"

// Processes inherit no lock here, so only --timeout and --settle say when a lost attempt has ended.

func shareLock(idempotency.ID) (unlock func(unknown bool), err error) { return func(bool) {}, nil }

func mayBeRunning(idempotency.ID) bool { return false }
