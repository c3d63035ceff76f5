package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"time"

	"github.com/idempotency/idempotency"
)

// A retry of a checkout that broke off goes on after the last step that was done.
func ExampleStep() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	step := func(ctx context.Context, name, order string) (string, error) {
		return idempotency.Step(ctx, idempotency.Task[string, string]{Name: name, Params: order}, func(context.Context, string) (string, error) {
			fmt.Println(name, order)
			return "done", nil
		})
	}
	task := idempotency.Task[string, string]{Name: "checkout", Key: "cart-17", Params: "A-7", Resume: time.Hour}
	for _, breaks := range []bool{true, false} {
		_, out, _ := idempotency.Do(context.Background(), guard, task, func(ctx context.Context, order string) (string, error) {
			if _, err := step(ctx, "charge", order); err != nil {
				return "", err
			}
			if breaks {
				return "", errors.New("the address book is down")
			}
			return step(ctx, "ship", order)
		})
		fmt.Println(out.Verdict)
	}
	// Output:
	// charge A-7
	// interrupted
	// ship A-7
	// ran
}

// A payment that timed out is not tried again. Someone finds it at the bank and says
// so, and from then on retries get that result.
func ExampleGuard_ResolveHappened() {
	ctx := context.Background()
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	task := idempotency.Task[string, string]{Name: "pay_invoice", Key: "job-1", Params: "A-7"}
	pay := func(context.Context, string) (string, error) { return "", context.DeadlineExceeded }
	_, _, err = idempotency.Do(ctx, guard, task, pay)
	fmt.Println("unknown:", errors.Is(err, idempotency.ErrOutcomeUnknown))

	for record, err := range guard.List(ctx, idempotency.StateUnknown) {
		if err != nil {
			log.Fatal(err)
		}
		result := &idempotency.Response{Status: http.StatusOK, Body: []byte(`"transfer-881"`)} // for Do, the value as JSON
		err = guard.ResolveHappened(idempotency.WithOperator(ctx, "on-call"), record.ID, record.Attempt, result, "it is on the bank statement")
		if err != nil {
			log.Fatal(err)
		}
	}

	transfer, out, err := idempotency.Do(ctx, guard, task, pay)
	fmt.Println(transfer, out.Verdict, err)
	// Output:
	// unknown: true
	// transfer-881 replayed <nil>
}
