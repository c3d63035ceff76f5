package rpcerr_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/rpcerr"
)

// The errors are those of real clients.
func TestALostAnswerIsToldFromARefusal(t *testing.T) {
	clients := map[string]func(*testing.T, string) error{
		"grpc-go": func(t *testing.T, addr string) error {
			conn, err := grpc.NewClient("passthrough:///"+addr, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
			require.NoError(t, err)
			defer conn.Close()
			return conn.Invoke(t.Context(), "/bank/Charge", new(emptypb.Empty), new(emptypb.Empty))
		},
		"connect": func(t *testing.T, addr string) error {
			transport := &http.Transport{Protocols: new(http.Protocols)}
			transport.Protocols.SetUnencryptedHTTP2(true)
			client := connect.NewClient[emptypb.Empty, emptypb.Empty](&http.Client{Transport: transport}, "http://"+addr+"/bank/Charge")
			_, err := client.CallUnary(t.Context(), connect.NewRequest(new(emptypb.Empty)))
			return err
		},
	}
	type connKey struct{}
	answers := func(code connect.Code) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			connect.NewErrorWriter().Write(w, r, connect.NewError(code, errors.New("no")))
		}
	}
	gateway := func(httpStatus int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(httpStatus) }
	}
	for name, c := range map[string]struct {
		bank http.HandlerFunc
		lost bool
		only string
	}{
		"a closed connection": {func(_ http.ResponseWriter, r *http.Request) { r.Context().Value(connKey{}).(net.Conn).Close() }, true, ""},
		// grpc-go reports it as Internal, with no cause.
		"a reset stream": {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, true, "connect"},
		"a deadline":     {bank: answers(connect.CodeDeadlineExceeded), lost: true},
		"a cancellation": {bank: answers(connect.CodeCanceled), lost: true},
		"a 502":          {bank: gateway(502), lost: true},
		"a 504":          {bank: gateway(504), lost: true},
		"a 503":          {bank: gateway(503), lost: true},
		"unavailable":    {bank: answers(connect.CodeUnavailable), lost: true},
		"a decline":      {bank: answers(connect.CodeFailedPrecondition)},
		"a failed dial":  {lost: true},
	} {
		for client, call := range clients {
			if c.only != "" && c.only != client {
				continue
			}
			t.Run(name+" in "+client, func(t *testing.T) {
				server := httptest.NewUnstartedServer(c.bank)
				server.Config.Protocols = new(http.Protocols)
				server.Config.Protocols.SetHTTP1(true)
				server.Config.Protocols.SetUnencryptedHTTP2(true)
				server.Config.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
					return context.WithValue(ctx, connKey{}, conn)
				}
				server.Start()
				defer server.Close()
				if c.bank == nil {
					server.Close()
				}
				err := call(t, server.Listener.Addr().String())
				require.Error(t, err)
				assert.Equal(t, c.lost, effect.CutShort(fmt.Errorf("bank: %w", err)), err)
			})
		}
	}
}

func TestEveryRefusalInATreeIsFound(t *testing.T) {
	s, err := status.New(codes.Unavailable, "").WithDetails(
		&errdetails.ErrorInfo{Domain: "bank", Reason: "FUNDS"}, &errdetails.ErrorInfo{Domain: rpcerr.Domain, Reason: "IN_PROGRESS"})
	require.NoError(t, err)
	detail, err := connect.NewErrorDetail(&errdetails.ErrorInfo{Domain: rpcerr.Domain, Reason: "OUTCOME_UNKNOWN"})
	require.NoError(t, err)
	outer := connect.NewError(connect.CodeUnknown, errors.Join(context.Canceled, s.Err()))
	outer.AddDetail(detail)
	assert.Empty(t, rpcerr.Refusals(nil))
	assert.Empty(t, rpcerr.Refusals((*connect.Error)(nil)))
	assert.Equal(t, []string{"outcome_unknown", "in_progress"}, rpcerr.Refusals(outer))
}

func TestAnErrorInfoIsReadAsProtobufReadsIt(t *testing.T) {
	const typeURL = "type.googleapis.com/google.rpc.ErrorInfo"
	random := rand.New(rand.NewPCG(1, 2))
	text := func() string {
		return []string{"", rpcerr.Domain, "\x12\x0b" + rpcerr.Domain, strings.Repeat("X", random.IntN(300))}[random.IntN(4)]
	}
	for range 2000 {
		info, want := &errdetails.ErrorInfo{Reason: text(), Domain: text(), Metadata: map[string]string{text(): text()}}, ""
		if info.GetDomain() == rpcerr.Domain {
			want = strings.ToLower(info.GetReason())
		}
		value, err := proto.Marshal(info)
		require.NoError(t, err)
		require.Equal(t, want, rpcerr.Refusal(typeURL, value))
		require.Empty(t, rpcerr.Refusal("type.googleapis.com/bank.ErrorInfo", value))
		value[random.IntN(len(value))] = byte(random.Uint32())
		require.NotPanics(t, func() { rpcerr.Refusal(typeURL, value[:random.IntN(len(value))]) })
	}
}

// Doubt counts even in an error that the step lists.
func TestAStepWhoseRPCIsInDoubtHasNoFallback(t *testing.T) {
	refusal := func(reason string) error {
		s, err := status.New(codes.Unknown, "").WithDetails(&errdetails.ErrorInfo{Domain: rpcerr.Domain, Reason: reason})
		require.NoError(t, err)
		return s.Err()
	}
	for name, c := range map[string]struct {
		err     error
		inDoubt bool
	}{
		"a deadline in grpc-go": {status.Error(codes.DeadlineExceeded, "late"), true},
		"a deadline in Connect": {connect.NewError(connect.CodeDeadlineExceeded, errors.New("late")), true},
		"a guard's doubt":       {refusal("OUTCOME_UNKNOWN"), true},
		"a guard's refusal":     {refusal("KEY_INVALID"), false},
		"a decline":             {status.Error(codes.FailedPrecondition, "no funds"), false},
	} {
		t.Run(name, func(t *testing.T) {
			guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
			require.NoError(t, err)
			type task = idempotency.Task[string, string]
			fellBack := false
			_, _, err = idempotency.Do(t.Context(), guard, task{Name: "pay", Key: "k", Resume: time.Hour}, func(ctx context.Context, _ string) (string, error) {
				_, err := idempotency.Step(ctx, task{Name: "first bank", Errors: []error{c.err}}, func(context.Context, string) (string, error) {
					return "", fmt.Errorf("bank: %w", c.err)
				})
				require.Error(t, err)
				return idempotency.Step(ctx, task{Name: "second bank"}, func(context.Context, string) (string, error) {
					fellBack = true
					return "paid", nil
				})
			})
			assert.Equal(t, !c.inDoubt, fellBack)
			assert.Equal(t, c.inDoubt, errors.Is(err, idempotency.ErrOutcomeUnknown), err)
		})
	}
}
