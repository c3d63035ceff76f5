package backend

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/seal"
)

const shadowKeyFile = "shadow.key"

// ShadowKeyring returns the keyring of a guard that shadows or has labels, and so hashes requests: the sealing keys, or else one
// that seals nothing, with a key from the state directory. If that cannot be kept it
// returns nil, which leaves the guard with a key of its own.
func (b *Backend) ShadowKeyring(ctx context.Context) *idempotency.Keyring {
	if b.Keyring != nil {
		return b.Keyring
	}
	ring, err := keptKeyring()
	if err != nil {
		b.opts.Logger.LogAttrs(ctx, slog.LevelWarn, "the key of the journal's hashes cannot be kept, so idem report and idem find cannot compare "+
			"writes across a restart: give a key in "+KeysVariable, slog.Any("error", err))
		return nil
	}
	return ring.OpenOnly()
}

func keptKeyring() (*idempotency.Keyring, error) {
	dir, err := StateDir(true)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, shadowKeyFile)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := createKey(path); err != nil {
			return nil, err
		}
	}
	text, err := readKeysFile(path)
	if err != nil {
		return nil, err
	}
	keys, err := parseKeys(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return idempotency.NewKeyring(keys...)
}

// createKey links a whole file into place, so that processes which start together
// all read the first one's key, and none reads half of it.
func createKey(path string) error {
	f, err := os.CreateTemp(filepath.Dir(path), "."+shadowKeyFile+"-") // with mode 0600
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	key := make([]byte, seal.KeyBytes)
	rand.Read(key)
	_, err = fmt.Fprintf(f, "%x\n", key)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Link(f.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
