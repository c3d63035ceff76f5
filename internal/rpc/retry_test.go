package rpc_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/rpc"
)

func retryPolicy(backoff string) grpc.DialOption {
	return grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "timeout": "60s", "retryPolicy": {"maxAttempts": 5,
		"initialBackoff": "` + backoff + `", "maxBackoff": "` + backoff + `", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE", "UNKNOWN"]}}]}`)
}

// A watchedStore calls its hook with the number of each claim, and fails the claim on an error.
type watchedStore struct {
	idempotency.Store
	claims atomic.Int32
	hook   func(claim int32) error
}

func (s *watchedStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	if err := s.hook(s.claims.Add(1)); err != nil {
		return idempotency.Record{}, false, err
	}
	return s.Store.Claim(ctx, w)
}

func watched(t *testing.T, s *service, hook func(int32) error) *watchedStore {
	store := &watchedStore{Store: idempotency.NewMemoryStore(idempotency.MemoryConfig{}), hook: hook}
	s.guard = newGuard(t, store)
	return store
}

func TestARetryPolicyWaitsOutAFullStoreAndStopsAtAnUnknownOutcome(t *testing.T) {
	s := &service{protocol: "grpc-go"}
	store := watched(t, s, func(claim int32) error { return map[int32]error{1: idempotency.ErrStoreFull}[claim] })
	s.start(t, func(ctx context.Context, _ *request) (*response, error) {
		setMetadata(ctx)
		return nil, context.DeadlineExceeded
	}, rpc.Config{})
	s.dial(t, retryPolicy("3600s")) // so a retry comes in time only by the pushback
	s.charge("k", &request{}).requireRefusal(t, codes.Unknown, "OUTCOME_UNKNOWN")
	assert.EqualValues(t, 2, store.claims.Load())
}

func TestARetryPolicyGetsAReplyThatWasDropped(t *testing.T) {
	s := &service{protocol: "grpc-go"}
	conns, finish := make(chan net.Conn, 8), make(chan struct{})
	letFinish := sync.OnceFunc(func() { close(finish) })
	defer letFinish()
	store := watched(t, s, func(claim int32) error {
		if claim == 3 { // the second was told "in progress"
			letFinish()
		}
		return nil
	})
	s.start(t, func(ctx context.Context, req *request) (*response, error) {
		setMetadata(ctx)
		(<-conns).Close()
		<-finish
		assert.NoError(t, ctx.Err(), "the work goes on without its caller")
		return succeed(ctx, req)
	}, rpc.Config{})
	s.dial(t, retryPolicy("0.01s"), grpc.WithContextDialer(func(_ context.Context, addr string) (net.Conn, error) {
		conn, err := net.Dial("tcp", addr)
		conns <- conn
		return conn, err
	}))
	got := s.charge("k", &request{})
	assert.Equal(t, "ch_1", got.value, got.status)
	assert.Equal(t, []string{"true"}, got.metadata["idempotent-replayed"])
	assert.GreaterOrEqual(t, store.claims.Load(), int32(3))
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestAStoreThatIsDownIsUnavailable(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		watched(t, s, func(int32) error { return errors.New("db7.internal is down") })
		s.start(t, succeed, rpc.Config{})
		got := s.charge("k", &request{})
		got.requireRefusal(t, codes.Unavailable, "STORE_UNAVAILABLE")
		assert.Equal(t, []string{"1000"}, got.metadata["grpc-retry-pushback-ms"])
		assert.Equal(t, "none", got.refusal().GetMetadata()["effect"])
		assert.NotContains(t, got.status.Message(), "db7")
	})
}

func TestADuplicateInProgressIsUnavailable(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		duplicate := make(chan answer, 1)
		s.start(t, func(ctx context.Context, req *request) (*response, error) {
			duplicate <- s.charge("k", req)
			return succeed(ctx, req)
		}, rpc.Config{})
		assert.Equal(t, "ch_1", s.charge("k", &request{}).value)
		got := <-duplicate
		got.requireRefusal(t, codes.Unavailable, "IN_PROGRESS")
		assert.Equal(t, []string{"1000"}, got.metadata["grpc-retry-pushback-ms"])
	})
}
