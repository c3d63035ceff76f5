package idemgrpc_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemgrpc"
)

// signups stands for your service. Each call of its method makes a user.
type signups struct {
	pb.UnimplementedTestServiceServer
	users int
}

func (s *signups) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.users++
	return &pb.SimpleResponse{Username: fmt.Sprint("user-", s.users)}, nil
}

func ExampleUnaryServerInterceptor() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	check(err)
	interceptor, err := idemgrpc.UnaryServerInterceptor(guard, idemgrpc.Config{})
	check(err)
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(interceptor)) // after authentication
	pb.RegisterTestServiceServer(server, &signups{})

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go server.Serve(listener)
	defer server.Stop()

	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer conn.Close()
	for _, key := range []string{"a", "a", "b"} {
		ctx := metadata.AppendToOutgoingContext(context.Background(), "idempotency-key", key)
		res, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{})
		check(err)
		fmt.Println(key, res.GetUsername())
	}
	// Output:
	// a user-1
	// a user-1
	// b user-2
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
