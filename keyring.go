package idempotency

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/storage/seal"
)

const maxKeys = 64

// A Keyring seals records, so that a store holds nothing readable of a request or its
// response. Set it as [Config.Keyring]. Records that are not sealed still open, and one
// that no key opens gives [ErrRecordUnreadable].
type Keyring struct {
	keys     []seal.Key
	openOnly bool
}

// NewKeyring returns a keyring of 1 to 64 random keys of 32 bytes each. The first seals,
// and all open. Keep a key until the last record that it sealed has expired.
func NewKeyring(keys ...[]byte) (*Keyring, error) {
	if len(keys) == 0 || len(keys) > maxKeys {
		return nil, fmt.Errorf("idempotency: a keyring has %d keys: want 1 to %d", len(keys), maxKeys)
	}
	k := new(Keyring)
	for i, key := range keys {
		if len(key) != seal.KeyBytes {
			return nil, fmt.Errorf("idempotency: key %d of the keyring is %d bytes long: want %d random bytes", i+1, len(key), seal.KeyBytes)
		}
		k.keys = append(k.keys, seal.NewKey(key))
	}
	return k, nil
}

// OpenOnly returns a keyring that opens the same records, and seals none. Deploy it on
// every instance first, so that none meets a record that it cannot open.
func (k *Keyring) OpenOnly() *Keyring { return &Keyring{keys: k.keys, openOnly: true} }

// The methods below take a nil keyring for none.

func (k *Keyring) validate() error {
	if k != nil && len(k.keys) == 0 {
		return errors.New("idempotency: Config.Keyring has no key: make it with NewKeyring")
	}
	return nil
}

func (k *Keyring) sealed(w Write) Write {
	if k != nil && !k.openOnly {
		w.Data = k.keys[0].Seal(sealedMark, w.ID[:], w.Data)
	}
	return w
}

// opened returns data that no key opens as it is, for decodeRecord to refuse.
func (k *Keyring) opened(id ID, data []byte) []byte {
	if k != nil && bytes.HasPrefix(data, []byte(sealedMark)) {
		if plain, ok := seal.Open(k.keys, sealedMark, id[:], data); ok {
			return plain
		}
	}
	return data
}
