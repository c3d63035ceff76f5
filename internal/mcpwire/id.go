package mcpwire

import (
	"crypto/rand"
	mathrand "math/rand/v2"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// We send requests under private ids. The client does not know them, so no
// cancellation of its own can reach such a request, not even through another instance.

// Private numbers lie between numberSpan and twice that: far from where clients
// count, and within the 32 bits that some servers read.
const numberSpan = 1 << 30

// The prefix and the first number are random so that guards can stand one behind the other.
var (
	privateIDPrefix = "idem-" + rand.Text()[:8] + "-"
	firstNumber     = mathrand.Uint64N(numberSpan) //nolint:gosec // it need only differ between processes
	numbersUsed     atomic.Uint64
)

// NewPrivateID returns the JSON of an id of the same kind as the client's, since
// some servers take only one kind.
func NewPrivateID(like jsontree.Value) string {
	if like.Kind() == jsontree.Number {
		return strconv.FormatUint(numberSpan+(firstNumber+numbersUsed.Add(1)-1)%numberSpan, 10)
	}
	return `"` + privateIDPrefix + rand.Text() + `"`
}

// PlainID drops what a server may add to an id that it has converted: 7 can come
// back as "7" or 7.0.
func PlainID(id string) string { return strings.TrimSuffix(strings.Trim(id, `"`), ".0") }

// MayBePrivate reports whether this process has used the id.
func MayBePrivate(id string) bool {
	if n, err := strconv.ParseUint(PlainID(id), 10, 31); err == nil {
		return n >= numberSpan && (n-firstNumber)%numberSpan < numbersUsed.Load()
	}
	return strings.HasPrefix(PlainID(id), privateIDPrefix)
}
