// Package idempotency makes a retried write safe.
package idempotency
