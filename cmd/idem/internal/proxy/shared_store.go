package proxy

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	markerTTL     = 90 * 24 * time.Hour
	markerTimeout = 2 * time.Second
)

// markerID is the record that says which upstream a store's unnamed proxies serve.
// No caller's scope has a carriage return, so no key leads to it.
var markerID = idempotency.RecordID("\rproxy", "upstream")

// WarnIfStoreIsShared is for a proxy without a name. It marks the store as this
// upstream's, and warns and reports true if it is another's already.
//
// The marker is a finished record, which nothing lists or journals. Its owner is a
// hash of the URL without its user, password and query.
func (u *Upstream) WarnIfStoreIsShared(ctx context.Context, store idempotency.Store, log *slog.Logger) bool {
	ctx, cancel := context.WithTimeout(ctx, markerTimeout)
	defer cancel()
	sum := sha256.Sum256([]byte(u.String()))
	marker := idempotency.Write{ID: markerID, Owner: idempotency.Owner(sum[:]), Data: []byte("upstream"), TTL: markerTTL}
	err := store.Forget(ctx, marker.ID, marker.Owner) // so that our own starts its time anew
	if err == nil {
		err = store.Finish(ctx, marker)
	}
	switch {
	case errors.Is(err, idempotency.ErrNotOwner):
		log.LogAttrs(ctx, slog.LevelWarn, "this store has served another upstream, whose responses this one's callers can get: "+
			"if that is another API, give this proxy a --name; if it is the same API at another address, change nothing")
	case err != nil:
		log.LogAttrs(ctx, slog.LevelWarn, "could not check whether this store has served another upstream", slog.Any("error", err))
	}
	return errors.Is(err, idempotency.ErrNotOwner)
}
