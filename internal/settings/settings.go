// Package settings holds the defaults, the limits and the checks of the library's
// settings, so that the fronts and the binary cannot drift from it. The fields of
// Config and Route with the same names say what each means.
package settings

import "time"

// The defaults of Config.
const (
	TTL          = 24 * time.Hour
	UnknownTTL   = 30 * 24 * time.Hour
	Lease        = 30 * time.Second
	Wait         = 5 * time.Second
	Timeout      = 5 * time.Minute
	Settle       = time.Minute
	StoreTimeout = 5 * time.Second
)

// The defaults of Route.
const (
	KeyHeader        = "Idempotency-Key"
	MaxRequestBytes  = 16 << 20
	MaxResponseBytes = 4 << 20
)

// The most that a setting may be.
const (
	// DurationLimit keeps sums of settings from overflowing.
	DurationLimit      = 50 * 365 * 24 * time.Hour
	RequestBytesLimit  = 1 << 30
	ResponseBytesLimit = 128 << 20
)
