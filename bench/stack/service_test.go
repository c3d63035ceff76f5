package stack_test

import (
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"connectrpc.com/connect"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/pgxstore"
)

const chargeMethod = "/pay.v1.Payments/Charge"

type sendReceipt struct{ Payment int64 }

func (sendReceipt) Kind() string { return "send_receipt" }

// newService returns the service. It calls written once a charge has made its writes.
func newService(ctx context.Context, pool *pgxpool.Pool, keyring *idempotency.Keyring, written func()) (http.Handler, error) {
	store, err := pgxstore.New(ctx, pool, pgxstore.Config{})
	if err != nil {
		return nil, err
	}
	guard, err := idempotency.New(store, idempotency.Config{Keyring: keyring, Journal: store.Journal(), Lease: time.Second})
	if err != nil {
		return nil, err
	}
	once, err := idemconnect.NewInterceptor(guard, idemconnect.Config{Required: true, Transactional: true})
	if err != nil {
		return nil, err
	}
	jobs, err := river.NewClient(riverpgxv5.New(pool), &river.Config{})
	if err != nil {
		return nil, err
	}

	charge := func(ctx context.Context, req *connect.Request[structpb.Struct]) (*connect.Response[structpb.Struct], error) {
		tx, _ := pgxstore.TxFromContext(ctx)
		defer tx.Rollback(ctx)
		var id int64
		amount := int64(req.Msg.GetFields()["amount"].GetNumberValue())
		if err := tx.QueryRow(ctx, `INSERT INTO payments (amount) VALUES ($1) RETURNING id`, amount).Scan(&id); err != nil {
			return nil, err
		}
		if _, err := jobs.InsertTx(ctx, tx, sendReceipt{id}, nil); err != nil {
			return nil, err
		}
		written()
		res, err := structpb.NewStruct(map[string]any{"payment": id, "client_secret": rand.Text()})
		return connect.NewResponse(res), err
	}
	return connect.NewUnaryHandler(chargeMethod, charge, connect.WithInterceptors(once)), nil
}
