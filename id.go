package idempotency

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"time"
)

// An ID names a record. It is a hash, so it can be logged and shown to callers
// without showing the key, though a guess at the key can be checked against it.
// Its text form is 32 hexadecimal digits.
type ID [16]byte

// RecordID returns the id of the record for a key in a scope. The scope is
// empty on a route without [Route.Scope].
func RecordID(scope, key string) ID {
	return hashID("record", scope, key)
}

// KeyHash returns the [Entry.KeyHash] of a caller's key.
func KeyHash(key string) ID { return hashID("key", key, "") }

// ScopeHash returns the [Entry.Scope] of a scope.
func ScopeHash(scope string) string {
	if scope == "" {
		return ""
	}
	return hashID("scope", scope, "").String()
}

// ParseID reads an id in its text form.
func ParseID(s string) (ID, error) {
	var id ID
	if len(s) == hex.EncodedLen(len(id)) {
		if _, err := hex.Decode(id[:], []byte(s)); err == nil {
			return id, nil
		}
	}
	return ID{}, fmt.Errorf("idempotency: %.64q is not a record id: want 32 hexadecimal digits", s)
}

// String returns the id's text form.
func (id ID) String() string { return hex.EncodeToString(id[:]) }

// IsZero reports whether id is the zero ID, which stands for "no record".
func (id ID) IsZero() bool { return id == ID{} }

// MarshalText implements [encoding.TextMarshaler].
func (id ID) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, id[:]), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

// An Owner is the random token of the attempt that holds a record.
type Owner [16]byte

// String returns the token in hexadecimal, which is also the attempt's id.
func (o Owner) String() string { return hex.EncodeToString(o[:]) }

// newOwner uses the runtime's ChaCha8, which the system has seeded, at a tenth of
// the cost of asking the system. The time keeps apart the copies of one process
// that are restored from a snapshot, seed and all.
func newOwner(now time.Time) (o Owner) {
	binary.LittleEndian.PutUint64(o[:8], rand.Uint64())
	binary.LittleEndian.PutUint64(o[8:], rand.Uint64()^uint64(now.UnixNano()))
	return o
}

// hashID is part of the stored format: the first half of the SHA-256 of its
// three arguments, each after its length as a varint. The kind keeps ids made
// for different purposes apart.
func hashID(kind, a, b string) ID {
	buf := make([]byte, 0, 192)
	for _, s := range [...]string{kind, a, b} {
		buf = append(binary.AppendUvarint(buf, uint64(len(s))), s...)
	}
	sum := sha256.Sum256(buf)
	return ID(sum[:])
}
