package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/protocanon"
)

// An intent's key has the names of fields in it, which a compatible schema may change. So the
// servers of a method agree, through the store, on the names that they saw first.
//
// Saved results cannot be changed or prolonged. The names are therefore saved afresh on each
// day that has calls, which also keeps them under the newest key of a keyring, and a schema
// with more fields saves a further version.

const (
	namesFront, namesScope = "rpc-names", "(rpc field names)"

	day         = 24 * time.Hour
	maxDaysBack = 400
	namesWait   = 5 * time.Second // for another server that is saving them
)

type requestType struct {
	method string
	schema protoreflect.MessageDescriptor
}

type namesOfDay struct {
	names protocanon.Names
	day   int64
}

func namesKey(method string, day int64, version int) string {
	return fmt.Sprintf("%s %d %d", method, day, version)
}

// firstNames returns the names by which r's key is derived. It asks the store once a day.
func (f *Front) firstNames(ctx context.Context, r *Request) (protocanon.Names, error) {
	typ, today := requestType{r.Method, r.Message.ProtoReflect().Descriptor()}, time.Now().Unix()/int64(day/time.Second)
	cached, _ := f.names.Load(typ)
	if known, ok := cached.(namesOfDay); ok && known.day == today {
		return known.names, nil
	}
	// They must outlast a record that is resumed, then unknown, and then resolved.
	cfg := f.guard.Config()
	life := min(f.cfg.Resume+cfg.UnknownTTL+2*cmp.Or(f.cfg.TTL, cfg.TTL)+2*day, maxDaysBack*day)

	names, versions, err := f.readNames(ctx, r.Method, today)
	for back := int64(1); err == nil && names == nil && back <= int64(life/day); back++ {
		if names, _, err = f.readNames(ctx, r.Method, today-back); errors.Is(err, idempotency.ErrRecordUnreadable) {
			err = nil // its key has been retired, and with it the records of that day
		}
	}
	for ; err == nil && (names.Add(typ.schema) || versions == 0); versions++ {
		names, err = f.saveNames(ctx, namesKey(r.Method, today, versions), names, life)
	}
	if err != nil {
		return nil, err
	}
	f.names.Store(typ, namesOfDay{names, today})
	return names, nil
}

// readNames returns a day's last version, if it has any, and their number.
func (f *Front) readNames(ctx context.Context, method string, day int64) (names protocanon.Names, versions int, err error) {
	for ; ; versions++ {
		info, err := f.guard.Lookup(ctx, idempotency.RecordID(namesScope, namesKey(method, day, versions)))
		if errors.Is(err, idempotency.ErrNotFound) || err == nil && info.Response == nil {
			return names, versions, nil
		} else if err != nil {
			return nil, 0, err
		}
		if names, err = protocanon.ParseNames(info.Response.Body); err != nil {
			return nil, 0, err
		}
	}
}

// saveNames returns the names that stand under key, which are another server's if that came first.
func (f *Front) saveNames(ctx context.Context, key string, names protocanon.Names, ttl time.Duration) (protocanon.Names, error) {
	body, err := json.Marshal(names)
	if err != nil {
		return nil, err
	}
	ours := idempotency.Result{Status: http.StatusOK, Body: body}
	out, err := f.guard.Run(ctx, idempotency.Call{
		Front: namesFront, Scope: namesScope, Key: key, Operation: namesScope, TTL: ttl, Wait: namesWait,
		Reconcile: func(context.Context) (idempotency.Result, error) { return ours, nil }, // a lost attempt has used none
	}, func(context.Context) idempotency.Result { return ours })
	if err != nil {
		return nil, err
	}
	return protocanon.ParseNames(out.Result.Body)
}
