package rpc_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/rpc"
)

func TestARetryGetsTheFirstAnswerWithItsMetadata(t *testing.T) {
	declined, err := status.New(codes.FailedPrecondition, "declined: 100% sûr").WithDetails(&errdetails.ErrorInfo{Domain: "bank", Reason: "FUNDS"})
	require.NoError(t, err)
	req := &request{Metadata: map[string]string{}}
	for i := range 20 {
		req.Metadata[fmt.Sprint(i)] = "x"
	}
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, func(ctx context.Context, req *request) (*response, error) {
			if setMetadata(ctx); req.GetDomain() == "poor" {
				return nil, declined.Err()
			}
			return succeed(ctx, req)
		}, rpc.Config{})
		for i := range 20 {
			paid, failed := s.charge("a", req), s.charge("b", &request{Domain: "poor"})
			require.Equal(t, "ch_1", paid.value, paid.status)
			require.True(t, proto.Equal(declined.Proto(), failed.status.Proto()), failed.status)
			for _, got := range []answer{paid, failed} {
				require.Equal(t, []string{"eu", "west"}, got.metadata["region"])
				require.Equal(t, []string{"yes"}, got.metadata["own"])
				require.Contains(t, [][]string{{"\x00\xff\n"}, {"AP8K"}}, got.metadata["trace-bin"])
				require.Len(t, got.metadata["idempotent-replayed"], min(i, 1))
			}
		}
		assert.EqualValues(t, 2, s.runs.Load())
	})
}

func TestAKeyIsBoundToItsRequestAndCaller(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{Vary: []string{"account"}, Credentials: []string{"x-token"}})
		require.Equal(t, "ch_1", s.charge("k", &request{}).value)
		s.charge("k", &request{Domain: "other"}).requireRefusal(t, codes.InvalidArgument, "REQUEST_MISMATCH")
		s.charge("k", &request{}, "account", "2").requireRefusal(t, codes.InvalidArgument, "REQUEST_MISMATCH")
		s.send(refund, &request{}, metadata.Pairs("idempotency-key", "k")).requireRefusal(t, codes.InvalidArgument, "REQUEST_MISMATCH")
		s.charge("k", &request{}, "authorization", "Bearer bob").requireRefusal(t, codes.Unknown, "CALLER_MISMATCH")
		s.charge("k", &request{}, "x-token", "bob").requireRefusal(t, codes.Unknown, "CALLER_MISMATCH")
		assert.EqualValues(t, 1, s.runs.Load())
	})
}
