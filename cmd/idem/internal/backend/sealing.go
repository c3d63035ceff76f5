package backend

import (
	"context"
	"encoding/hex"
	"errors"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/seal"
)

// GiveKeys tells an operator what to do about sealed records.
const GiveKeys = "give the servers' keys in " + KeysVariable + " or --seal-keys-file"

// A server that seals leaves two marks in its store: that it does, and with which key.
// By default they outlast the records from before, which cannot tell an operator so.
const markTTL = 90 * 24 * time.Hour

var sealedMarkID = idempotency.RecordID("\rsealed", "any")

func keyMarkID(key []byte) idempotency.ID {
	return idempotency.RecordID("\rsealed", hex.EncodeToString(seal.NewKey(key).Hash([]byte("mark"))))
}

func (b *Backend) loadKeyring() error {
	keys, err := readKeys(b.opts.SealKeysFile)
	switch {
	case err != nil:
		return err
	case keys == nil && b.opts.Seal != nil && *b.opts.Seal:
		return errors.New("--seal needs keys, in " + KeysVariable + " or --seal-keys-file")
	case keys == nil:
		return nil
	}
	if b.Keyring, err = idempotency.NewKeyring(keys...); err != nil {
		return err
	}
	if b.opts.Seal != nil && !*b.opts.Seal {
		b.Keyring = b.Keyring.OpenOnly()
	} else {
		b.sealingKey = keys[0]
	}
	return nil
}

// Sealing says, for the log, what becomes of new records.
func (b *Backend) Sealing() string {
	switch {
	case b.Keyring == nil:
		return "off"
	case b.sealingKey == nil:
		return "open-only"
	}
	return "on"
}

// noteSealing leaves a server's marks, or warns one who has no keys of another's.
func (b *Backend) noteSealing(ctx context.Context) {
	if b.Keyring == nil && b.opts.Seal == nil {
		if sealed, _ := b.hasMark(ctx, sealedMarkID); sealed { // a store that fails is reported where it is used
			b.opts.Logger.LogAttrs(ctx, slog.LevelWarn, "this store has sealed records, which are unreadable here: "+GiveKeys)
		}
	}
	if b.sealingKey == nil || b.opts.Access != Serve {
		return
	}
	for _, id := range []idempotency.ID{sealedMarkID, keyMarkID(b.sealingKey)} {
		mark := idempotency.Write{ID: id, Owner: idempotency.Owner{1}, Data: []byte("sealed"), TTL: markTTL}
		// A result cannot be renewed, only replaced.
		if err := errors.Join(b.Store.Forget(ctx, id, mark.Owner), b.Store.Finish(ctx, mark)); err != nil {
			b.opts.Logger.LogAttrs(ctx, slog.LevelWarn, "the store could not be marked as sealed", slog.Any("error", err))
		}
	}
}

func (b *Backend) hasMark(ctx context.Context, id idempotency.ID) (bool, error) {
	_, err := b.Store.Get(ctx, id)
	if errors.Is(err, idempotency.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// CheckSealing comes before an operator settles a record. Unless --seal says what is meant,
// it refuses a plain result among sealed ones, and a key that the servers may lack, which
// would leave the record unreadable to them and past settling again.
func (b *Backend) CheckSealing(ctx context.Context, id idempotency.ID) error {
	if b.opts.Seal != nil {
		return nil
	}
	if b.Keyring == nil {
		sealed, err := b.hasMark(ctx, sealedMarkID)
		if sealed {
			return errors.New("nothing was changed, as this store's servers seal: " + GiveKeys + ", or --seal=false to write in the clear")
		}
		return err
	}
	if known, err := b.hasMark(ctx, keyMarkID(b.sealingKey)); known || err != nil {
		return err
	}
	// The library leaves no marks, but the record itself may be under this key.
	held, err := b.Store.Get(ctx, id)
	if err != nil || seal.NewKey(b.sealingKey).Sealed(id[:], held.Data) {
		return err
	}
	return errors.New("nothing was changed, as no server is known to seal with the first key: " +
		"give --seal if they all have it, or --seal=false to write in the clear")
}
