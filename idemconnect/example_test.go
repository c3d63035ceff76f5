package idemconnect_test

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
)

func ExampleNewInterceptor() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	check(err)
	interceptor, err := idemconnect.NewInterceptor(guard, idemconnect.Config{})
	check(err)

	// Generated code takes the same option: payv1connect.NewPaymentsHandler(service, option).
	option := connect.WithInterceptors(interceptor) // after authentication
	const method = "/pay.v1.Payments/Charge"
	charges := 0
	server := httptest.NewServer(connect.NewUnaryHandlerSimple(method, func(context.Context, *wrapperspb.Int64Value) (*wrapperspb.StringValue, error) {
		charges++
		return wrapperspb.String(fmt.Sprint("ch_", charges)), nil
	}, option))
	defer server.Close()

	client := connect.NewClient[wrapperspb.Int64Value, wrapperspb.StringValue](server.Client(), server.URL+method)
	for _, key := range []string{"a", "a", "b"} {
		req := connect.NewRequest(wrapperspb.Int64(1999))
		req.Header().Set("Idempotency-Key", key)
		res, err := client.CallUnary(context.Background(), req)
		check(err)
		fmt.Println(key, res.Msg.GetValue())
	}
	// Output:
	// a ch_1
	// a ch_1
	// b ch_2
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
