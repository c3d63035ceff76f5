package idempotency_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"strings"

	"github.com/idempotency/idempotency"
)

// A front guards a protocol of its own. Here a request is one line, "VERB {json}",
// and a reply is a word and some text. The word is kept in Meta.
func ExampleGuard_Run() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	ctx, parcels := context.Background(), 0

	ship := func(params string) idempotency.Result {
		parcels++
		if strings.Contains(params, "Atlantis") {
			return idempotency.Result{Status: 504, Meta: []byte("TIMEOUT"), Effect: idempotency.EffectUnknown}
		}
		return idempotency.Result{Status: 200, Meta: []byte("OK"), Body: fmt.Appendf(nil, "parcel %d", parcels)}
	}

	serve := func(user, line string) {
		verb, params, _ := strings.Cut(line, " ")
		call := idempotency.Call{Front: "lines", Scope: user, Operation: verb, Endpoint: sha256.Sum256([]byte(verb))}
		var out idempotency.Outcome
		err := call.Identify([]byte(params), &idempotency.Intent{Name: verb, Fields: []string{"order"}}, nil)
		if refusal, ok := errors.AsType[*idempotency.Error](err); ok {
			guard.Refuse(ctx, call, refusal) // so that the journal and the metrics have it
		} else if err == nil {
			out, err = guard.Run(ctx, call, func(context.Context) idempotency.Result { return ship(params) })
		}

		if refusal, ok := errors.AsType[*idempotency.Error](err); ok {
			fmt.Println("ERR", refusal.Code)
		} else if err != nil {
			log.Fatal(err) // the front has made a malformed call
		} else {
			fmt.Printf("%s %q (%s)\n", out.Result.Meta, out.Result.Body, out.Verdict)
		}
	}

	serve("acme", `SHIP {"order":1,"to":"Oslo"}`)
	serve("acme", `SHIP {"to":"Oslo","order":1}`)
	serve("acme", `SHIP {"order":1,"to":"Rome"}`)
	serve("acme", `SHIP {"to":"Rome"}`)
	serve("acme", `SHIP {"order":2,"to":"Atlantis"}`)
	serve("acme", `SHIP {"order":2,"to":"Atlantis"}`)

	// An operator finds the parcel, and supplies the reply in the front's own terms.
	for lost, err := range guard.List(ctx, idempotency.StateUnknown) {
		if err == nil {
			reply := &idempotency.Response{Meta: []byte("OK"), Body: []byte("parcel 2")}
			err = guard.ResolveHappened(ctx, lost.ID, lost.Attempt, reply, "the carrier has it")
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	serve("acme", `SHIP {"order":2,"to":"Atlantis"}`)
	// Output:
	// OK "parcel 1" (ran)
	// OK "parcel 1" (replayed)
	// ERR request_mismatch
	// ERR intent_invalid
	// TIMEOUT "" (unknown)
	// ERR outcome_unknown
	// OK "parcel 2" (replayed)
}
