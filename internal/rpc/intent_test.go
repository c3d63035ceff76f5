package rpc_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/identity/protocanon"
	"github.com/idempotency/idempotency/internal/rpc"
)

// order returns a request of a schema in which the invoice has the given name and type.
func order(t *testing.T, name, typ, moreFields, text string) proto.Message {
	var file descriptorpb.FileDescriptorProto
	require.NoError(t, prototext.Unmarshal(fmt.Appendf(nil, `name: "o.proto" syntax: "proto3" message_type { name: "Order"
		field { name: %q number: 1 type: %s } field { name: "urgent" number: 2 type: TYPE_BOOL }
		field { name: "parts" number: 3 type: TYPE_MESSAGE type_name: ".Order" label: LABEL_REPEATED }
		field { name: "note" number: 4 type: TYPE_STRING } %s }`, name, typ, moreFields), &file))
	desc, err := protodesc.NewFile(&file, nil)
	require.NoError(t, err)
	m := dynamicpb.NewMessage(desc.Messages().Get(0))
	require.NoError(t, prototext.Unmarshal([]byte(text), m))
	return m
}

// ran reports whether a server that has just started runs the request, or else replays it.
func ran(t *testing.T, guard *idempotency.Guard, fields []string, m proto.Message) bool {
	front, err := rpc.New("rpc", guard, rpc.Config{Scope: alice, TTL: 10 * 24 * time.Hour, Intent: &idempotency.Intent{Fields: fields}})
	require.NoError(t, err)
	reply := front.Serve(t.Context(), &rpc.Request{Method: charge, Message: m}, func(context.Context) rpc.Reply {
		return rpc.Reply{Message: wrapperspb.String("ch_1")}
	})
	if reply != nil {
		require.Nil(t, reply.Status)
	}
	return reply == nil
}

func TestACompatibleSchemaKeepsAnIntentsKey(t *testing.T) {
	for _, fields := range [][2][]string{{}, {{"invoice", "parts.invoice"}, {"bill", "parts.bill"}}} {
		synctest.Test(t, func(t *testing.T) {
			guard := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
			before := func(n int) proto.Message {
				return order(t, "invoice", "TYPE_INT32", "", fmt.Sprintf("invoice: %d parts { invoice: 2 }", n))
			}
			after := func(n int) proto.Message {
				return order(t, "bill", "TYPE_INT64", `field { name: "invoice" number: 9 type: TYPE_STRING }`, fmt.Sprintf("bill: %d parts { bill: 2 }", n))
			}
			assert.True(t, ran(t, guard, fields[0], before(1)))
			assert.False(t, ran(t, guard, fields[1], after(1)))
			time.Sleep(9 * 24 * time.Hour)
			assert.False(t, ran(t, guard, fields[1], after(1)))
			assert.True(t, ran(t, guard, fields[1], after(2)))
			assert.False(t, ran(t, guard, fields[0], before(2)))
		})
	}
}

func TestAKeyDerivedFromPlainProtobufJSONIsTheSame(t *testing.T) {
	for _, fields := range [][]string{nil, {"invoice"}} {
		guard := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
		m := order(t, "invoice", "TYPE_INT64", `field { name: "rate" number: 9 type: TYPE_DOUBLE }`, `invoice: 7 rate: 1e-9 note: "<é&\u2028>" parts { urgent: true }`)
		require.True(t, ran(t, guard, fields, m))
		params, err := protocanon.AsJSON.Marshal(m)
		require.NoError(t, err)
		id, err := intent.Spec{Name: charge, Fields: fields}.JSON(params, nil)
		require.NoError(t, err)
		out, err := guard.Run(t.Context(), idempotency.Call{Front: "rpc", Scope: "alice", Key: id.Key, Endpoint: sha256.Sum256([]byte(charge)), Params: id.Params},
			func(context.Context) idempotency.Result { return idempotency.Result{Status: 200} })
		require.NoError(t, err)
		assert.Equal(t, idempotency.VerdictReplayed, out.Verdict)
	}
}

func TestZeroAndFalseAreValues(t *testing.T) {
	guard, fields := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{})), []string{"invoice", "urgent", "parts.invoice"}
	for _, want := range []bool{true, false} {
		for _, text := range []string{"parts {}", "urgent: true parts {}", "invoice: 1 parts {}"} {
			assert.Equal(t, want, ran(t, guard, fields, order(t, "invoice", "TYPE_INT64", "", text)), text)
		}
	}
}

func TestACodeThatDoesNotBlameTheRequestFreesNoDerivedKey(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		for i, code := range []codes.Code{codes.ResourceExhausted, codes.Aborted, codes.Internal, codes.Unknown, codes.DataLoss, codes.Unimplemented} {
			s.start(t, failWith(status.Error(code, "too large")), rpc.Config{Scope: alice, Intent: &idempotency.Intent{}})
			s.charge("", &request{Domain: code.String()}).requireRefusal(t, code, "")
			retry := s.charge("", &request{Domain: code.String()})
			retry.requireRefusal(t, codes.Unknown, "OUTCOME_UNKNOWN")
			assert.Contains(t, retry.status.Message(), "too large")
			assert.EqualValues(t, i+1, s.runs.Load())
		}
	})
}

func TestACorrectionRunsOnceSettledUnlessVaryIsSet(t *testing.T) {
	for _, vary := range [][]string{nil, {"account"}} {
		s := &service{protocol: "grpc-go", guard: newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))}
		s.start(t, failWith(status.Error(codes.Internal, "down")), rpc.Config{
			Scope: alice, Intent: &idempotency.Intent{Fields: []string{"domain"}}, Vary: vary, Timeout: time.Second, Settle: time.Millisecond,
			Reconcile: func(context.Context, proto.Message) (proto.Message, error) { return nil, idempotency.ErrDidNotHappen },
		})
		s.charge("", &request{Domain: "7"})
		corrected := &request{Domain: "7", Reason: "corrected"}
		if vary != nil {
			s.charge("", corrected).requireRefusal(t, codes.InvalidArgument, "REQUEST_MISMATCH")
			continue
		}
		require.Eventually(t, func() bool { s.charge("", corrected); return s.runs.Load() == 2 }, 30*time.Second, 100*time.Millisecond)
	}
}

func TestHealthAndReflectionPass(t *testing.T) {
	guard := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
	for _, cfg := range []rpc.Config{{Required: true}, {Scope: alice, Intent: &idempotency.Intent{}}} {
		front, err := rpc.New("rpc", guard, cfg)
		require.NoError(t, err)
		for method, want := range map[string]bool{
			charge: true, "/grpc.health.v1.Health/Check": false, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": false,
		} {
			assert.Equal(t, want, front.Guards(&rpc.Request{Method: method}), method)
		}
	}
}
