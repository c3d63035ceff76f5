// Package seal encrypts a record's data. docs/formats.md describes the format.
package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/fips140"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"slices"
)

// KeyBytes is the length of a key.
const KeyBytes = 32

const (
	markBytes = 2
	nameBytes = 4
	saltBytes = 24
)

// A Key seals and opens. Its secret is in a closure, which no formatter or encoder can print.
type Key struct {
	name   [nameBytes]byte
	derive func(purpose string, salt []byte) []byte
}

// NewKey copies secret.
func NewKey(secret []byte) Key {
	secret = slices.Clone(secret)
	derive := func(purpose string, salt []byte) []byte {
		mac := hmac.New(sha256.New, secret)
		mac.Write(append([]byte("idempotency "+purpose+"\x00"), salt...))
		return mac.Sum(nil)
	}
	return Key{[nameBytes]byte(derive("name", nil)), derive}
}

// Hash returns a keyed hash of text, which is of no use for opening anything.
func (k Key) Hash(text []byte) []byte { return k.derive("hash", text) }

// aead returns the cipher of one record. It seals once, so its nonce can be constant,
// and the number of records under a Key is bounded by the salt, not by the nonce.
func (k Key) aead(salt []byte) (cipher.AEAD, []byte) {
	block, _ := aes.NewCipher(k.derive("record", salt)) // the length is right
	// GODEBUG=fips140=only refuses GCM with a nonce of the caller's, lest it repeat under
	// a key. Here no key is used twice, and the stored format has no room for a random nonce.
	var gcm cipher.AEAD
	fips140.WithoutEnforcement(func() { gcm, _ = cipher.NewGCM(block) }) // fails only for another block size
	return gcm, make([]byte, gcm.NonceSize())
}

// Seal returns mark, and after it data in a form that only k opens, and only for this id.
func (k Key) Seal(mark string, id, data []byte) []byte {
	salt := make([]byte, saltBytes)
	rand.Read(salt)
	gcm, nonce := k.aead(salt)
	head := make([]byte, 0, len(mark)+nameBytes+saltBytes+len(data)+gcm.Overhead())
	head = append(append(append(head, mark...), k.name[:]...), salt...)
	return gcm.Seal(head, nonce, data, slices.Concat(head, id))
}

// Sealed reports whether data is a record that k has sealed for this id.
func (k Key) Sealed(id, data []byte) bool {
	_, ok := Open([]Key{k}, string(data[:min(len(data), markBytes)]), id, data)
	return ok
}

// Open undoes Seal, for sealed that begins with mark. It does not change sealed.
func Open(keys []Key, mark string, id, sealed []byte) (data []byte, ok bool) {
	n := len(mark) + nameBytes + saltBytes
	if len(sealed) < n {
		return nil, false
	}
	head := sealed[:n]
	for _, k := range keys {
		if k.name != [nameBytes]byte(head[len(mark):]) {
			continue
		}
		gcm, nonce := k.aead(head[n-saltBytes:])
		if data, err := gcm.Open(nil, nonce, sealed[n:], slices.Concat(head, id)); err == nil {
			return data, true
		}
	}
	return nil, false
}
