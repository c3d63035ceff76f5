package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/idempotency/idempotency"
)

// A queue delivers a message at least once. The consumer takes the message's id as
// the key, and acknowledges it only when the work is known to be done.
func ExampleDo_queue() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	errBusy, busy := errors.New("the bank is busy"), true
	pay := func(ctx context.Context, invoice string) (string, error) {
		switch {
		case invoice == "A-8" && busy:
			busy = false
			idempotency.Declare(ctx, idempotency.EffectNone) // frees the key, so the next delivery runs
			return "", errBusy
		case invoice == "A-9":
			return "", context.DeadlineExceeded // the bank may have paid
		}
		fmt.Println("paying", invoice)
		return "paid", nil
	}

	type message struct{ id, invoice string }
	for _, m := range []message{{"m1", "A-7"}, {"m1", "A-7"}, {"m2", "A-8"}, {"m2", "A-8"}, {"m3", "A-9"}} {
		_, out, err := idempotency.Do(context.Background(), guard, idempotency.Task[string, string]{
			Name: "pay_invoice", Scope: "invoices-queue", Key: m.id, Params: m.invoice,
		}, pay)
		refusal, refused := errors.AsType[*idempotency.Error](err)
		switch {
		case err == nil:
			fmt.Println(m.id, "acknowledge:", out.Verdict)
		case out.Verdict == idempotency.VerdictNoEffect, refused && refusal.RetryAfter > 0:
			fmt.Println(m.id, "deliver again later")
		default: // a saved failure or an unknown outcome, which only a look-up or an operator can change
			fmt.Println(m.id, "move to the dead letters:", out.Verdict)
		}
	}
	// Output:
	// paying A-7
	// m1 acknowledge: ran
	// m1 acknowledge: replayed
	// m2 deliver again later
	// paying A-8
	// m2 acknowledge: ran
	// m3 move to the dead letters: unknown
}
