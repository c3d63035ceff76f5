package rpc_test

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/internal/rpc"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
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

func TestWhichCallsAreGuarded(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{Methods: []string{charge}, Required: true}, rpc.Config{Methods: []string{refund}})
		s.charge("", &request{}).requireRefusal(t, codes.InvalidArgument, "KEY_MISSING")
		s.charge(strings.Repeat("k", 256), &request{}).requireRefusal(t, codes.InvalidArgument, "KEY_INVALID")
		for range 2 {
			s.send(refund, &request{}, nil)
			s.send(refund, &request{}, metadata.Pairs("idempotency-key", "k"))
		}
		assert.EqualValues(t, 3, s.runs.Load())

		s.start(t, succeed, rpc.Config{}, rpc.Config{})
		assert.Contains(t, s.charge("twice", &request{}).status.Message(), "must not overlap")
		_, err := s.guard.Lookup(t.Context(), idempotency.RecordID("", "twice"))
		assert.ErrorIs(t, err, idempotency.ErrNotFound)
	})
}

func TestStreamsAndReadsPass(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{Required: true})
		assert.Equal(t, "ch_1", s.send(get, &request{}, nil).value)
		for range 2 {
			assert.Equal(t, "ch_1", s.send(get, &request{}, metadata.Pairs("idempotency-key", "k")).value)
			assert.Equal(t, "ch_1", s.watch("k"))
		}
		assert.EqualValues(t, 5, s.runs.Load())
	})
}

func TestTheKeyInAField(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{KeyField: "reason"})
		for _, key := range []string{"", "k", ""} {
			assert.Equal(t, "ch_1", s.charge(key, &request{Reason: "k"}).value)
		}
		s.charge("other", &request{Reason: "k"}).requireRefusal(t, codes.InvalidArgument, "KEY_INVALID")
		s.charge("", &request{Reason: "\n"}).requireRefusal(t, codes.InvalidArgument, "KEY_INVALID")
		assert.EqualValues(t, 1, s.runs.Load())
	})
}

func TestScopesKeepCallersApart(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		var caller atomic.Value
		s.start(t, succeed, rpc.Config{Scope: func(context.Context) string { return caller.Load().(string) }})
		for i, name := range []string{"alice", "bob", "alice"} {
			caller.Store(name)
			assert.Equal(t, "ch_1", s.charge("k", &request{}, "authorization", fmt.Sprint(i)).value)
		}
		caller.Store("")
		s.charge("k", &request{}).requireRefusal(t, codes.Internal, "SCOPE_MISSING")
		assert.EqualValues(t, 2, s.runs.Load())
	})
}

func TestAnIntent(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, func(ctx context.Context, req *request) (*response, error) {
			if req.GetDomain() == "typo" {
				return nil, status.Error(codes.InvalidArgument, "no such currency")
			}
			return succeed(ctx, req)
		}, rpc.Config{Scope: alice, Intent: &idempotency.Intent{Fields: []string{"metadata.invoice"}, Ignore: []string{"reason"}}})
		invoice := map[string]string{"invoice": "7"}
		assert.Equal(t, "no such currency", s.charge("", &request{Metadata: invoice, Domain: "typo"}).status.Message())
		assert.Equal(t, "ch_1", s.charge("a", &request{Metadata: invoice, Reason: "one"}).value)
		assert.Equal(t, "ch_1", s.charge("b", &request{Metadata: invoice, Reason: "two"}).value)
		s.charge("", &request{Metadata: invoice, Domain: "usd"}).requireRefusal(t, codes.InvalidArgument, "REQUEST_MISMATCH")
		s.charge("", &request{}).requireRefusal(t, codes.InvalidArgument, "INTENT_INVALID")
		assert.EqualValues(t, 2, s.runs.Load())

		if s.protocol != "connect-json" { // which sends no unknown field
			s.start(t, succeed, rpc.Config{Scope: alice, Intent: &idempotency.Intent{}})
			newer := &request{}
			newer.ProtoReflect().SetUnknown([]byte{0x78, 1})
			s.charge("", newer).requireRefusal(t, codes.InvalidArgument, "INTENT_INVALID")
		}
	})
}

func relayed(t *testing.T, reason string) error {
	s, err := status.New(codes.Unavailable, "downstream").WithDetails(&errdetails.ErrorInfo{Domain: "idempotency", Reason: reason})
	require.NoError(t, err)
	return s.Err()
}

func TestAHandlerThatWasCutShortIsUnknown(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		for i, err := range []error{
			context.Canceled, fmt.Errorf("bank: %w", context.DeadlineExceeded), status.Error(codes.DeadlineExceeded, "bank"),
			status.Error(codes.Canceled, "bank"), status.Error(codes.Unavailable, "upstream connect error"), relayed(t, "COMMIT_UNKNOWN"), idempotency.NewError(idempotency.ErrInterrupted, idempotency.ID{}, ""),
		} {
			s.start(t, failWith(err), rpc.Config{})
			for range 2 {
				got := s.charge(fmt.Sprint(i), &request{})
				got.requireRefusal(t, codes.Unknown, "OUTCOME_UNKNOWN")
				assert.Equal(t, []string{"-1"}, got.metadata["grpc-retry-pushback-ms"])
				assert.Equal(t, map[string]string{"effect": "unknown", "id": idempotency.RecordID("", fmt.Sprint(i)).String()}, got.refusal().GetMetadata())
			}
			assert.EqualValues(t, i+1, s.runs.Load())
		}
	})
}

func TestAnotherGuardsRefusalIsNotPassedOffAsOurs(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, failWith(relayed(t, "STORE_UNAVAILABLE")), rpc.Config{})
		for range 2 {
			s.charge("k", &request{}).requireRefusal(t, codes.Unavailable, "")
		}
		assert.EqualValues(t, 1, s.runs.Load())
	})
}

func TestReconcile(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, failWith(context.Canceled), rpc.Config{Reconcile: func(_ context.Context, req proto.Message) (proto.Message, error) {
			return map[string]proto.Message{"found": wrapperspb.String("ch_9"), "wrong type": req}[req.(*request).GetDomain()], nil
		}})
		for domain, want := range map[string]string{"found": "ch_9", "wrong type": "", "nil": ""} {
			s.charge(domain, &request{Domain: domain})
			if got := s.charge(domain, &request{Domain: domain}); assert.Equal(t, want, got.value) && want == "" {
				got.requireRefusal(t, codes.Unavailable, "OUTCOME_UNKNOWN") // the next look-up may work
			}
		}
		assert.EqualValues(t, 3, s.runs.Load())
	})
}

func TestAnOperatorsResult(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, failWith(context.Canceled), rpc.Config{})
		resolved := func(key string, httpStatus int, body string) answer {
			s.charge(key, &request{})
			info, err := s.guard.Lookup(t.Context(), idempotency.RecordID("", key))
			require.NoError(t, err)
			require.NoError(t, s.guard.ResolveHappened(t.Context(), info.ID, info.Attempt, &idempotency.Response{Status: httpStatus, Body: []byte(body)}, "seen"))
			return s.charge(key, &request{})
		}
		assert.Equal(t, "ch_2", resolved("json", 201, "\uFEFF\"ch_2\"\r\n").value)
		assert.EqualError(t, resolved("declined", 402, "declined\n").status.Err(), "rpc error: code = FailedPrecondition desc = declined")
		assert.EqualError(t, resolved("gone", 404, "").status.Err(), "rpc error: code = NotFound desc = Not Found")
		resolved("no body", 200, "").requireRefusal(t, codes.Unknown, "RESPONSE_NOT_KEPT")
		resolved("another type", 200, `{"id":1}`).requireRefusal(t, codes.Unknown, "RECORD_UNREADABLE")
		assert.EqualValues(t, 5, s.runs.Load())
	})
}

func TestTheDefaultOfIdemResolveIsNoMessage(t *testing.T) {
	url := testenv.StartPostgres(t).URL
	db, err := sql.Open("pgx", url)
	require.NoError(t, err)
	defer db.Close()
	store, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	s := &service{protocol: "grpc-go", guard: newGuard(t, store)}
	s.start(t, failWith(context.Canceled), rpc.Config{})
	resolved := func(httpStatus string) answer {
		id := s.charge(httpStatus, &request{}).refusal().GetMetadata()["id"]
		out, err := exec.Command(testenv.BuildIdem(t), "resolve", id, "--happened", "--status", httpStatus, "--reason", "seen", "--store", url).CombinedOutput()
		require.NoError(t, err, string(out))
		return s.charge(httpStatus, &request{})
	}
	resolved("200").requireRefusal(t, codes.Unknown, "RESPONSE_NOT_KEPT")
	assert.EqualError(t, resolved("404").status.Err(), "rpc error: code = NotFound desc = Not Found")
}

func TestDoubtIsFoundInAWrappedStatusOfEitherLibrary(t *testing.T) {
	asConnect := func(err error) error {
		s := status.Convert(err)
		wire := connect.NewWireError(connect.Code(s.Code()), errors.New(s.Message()))
		for _, packed := range s.Proto().GetDetails() {
			detail, _ := connect.NewErrorDetail(packed)
			wire.AddDetail(detail)
		}
		return wire
	}
	eachProtocol(t, func(t *testing.T, s *service) {
		var cause error
		s.start(t, func(context.Context, *request) (*response, error) {
			return nil, connect.NewError(connect.CodeInternal, errors.Join(errors.New("the bank"), relayed(t, "STORE_UNAVAILABLE"), cause))
		}, rpc.Config{})
		for i, doubtful := range []error{
			status.Error(codes.DeadlineExceeded, "late"), status.Error(codes.Canceled, "gone"), relayed(t, "OUTCOME_UNKNOWN"),
			status.Error(codes.Unavailable, "error reading from server: EOF"),
		} {
			for j, err := range []error{doubtful, asConnect(doubtful)} {
				cause = err
				s.charge(fmt.Sprint(i, "-", j), &request{}).requireRefusal(t, codes.Unknown, "OUTCOME_UNKNOWN")
			}
		}
		cause = asConnect(status.Error(codes.NotFound, "no such card"))
		got := s.charge("sure", &request{})
		assert.Contains(t, got.status.Message(), "no such card")
		assert.Nil(t, got.refusal())
	})
}

func TestAResponsePastTheLimitIsNotKept(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{MaxResponseBytes: 5})
		assert.Equal(t, "ch_1", s.charge("k", &request{}).value)
		s.charge("k", &request{}).requireRefusal(t, codes.Unknown, "RESPONSE_NOT_KEPT")
	})
}

func TestAServerFaultResumesAndADeclineIsSaved(t *testing.T) {
	for name, intent := range map[string]*idempotency.Intent{"key": nil, "intent": {}} {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, s *service) {
				var steps atomic.Int32
				s.start(t, func(ctx context.Context, req *request) (*response, error) {
					_, err := idempotency.Step(ctx, idempotency.Task[int, int32]{Name: "hold"}, func(context.Context, int) (int32, error) { return steps.Add(1), nil })
					assert.NoError(t, err)
					if setMetadata(ctx); s.runs.Load() == 1 {
						return nil, status.Error(codes.Internal, "the ledger is down")
					}
					return nil, status.Error(codes.FailedPrecondition, "declined")
				}, rpc.Config{Resume: time.Hour, Scope: alice, Intent: intent})

				got := s.charge("k", &request{})
				got.requireRefusal(t, codes.Unavailable, "INTERRUPTED")
				assert.Equal(t, "unknown", got.refusal().GetMetadata()["effect"])
				assert.Empty(t, got.metadata["region"])
				for range 2 {
					assert.Equal(t, "declined", s.charge("k", &request{}).status.Message())
					assert.Equal(t, "declined", s.charge("at once", &request{Domain: "other"}).status.Message())
				}
				assert.EqualValues(t, 3, s.runs.Load())
				assert.EqualValues(t, 2, steps.Load())
			})
		})
	}
}

func TestAFailureRollsItsTransactionBack(t *testing.T) {
	db, err := sql.Open("pgx", testenv.StartPostgres(t).URL)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	store, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	eachProtocol(t, func(t *testing.T, s *service) {
		_, err := db.Exec("drop table if exists charges; create table charges (outcome text)")
		require.NoError(t, err)
		s.guard = newGuard(t, store)
		s.start(t, func(ctx context.Context, req *request) (*response, error) {
			tx, _ := sqlstore.TxFromContext(ctx)
			_, err := tx.ExecContext(ctx, "insert into charges values ($1)", req.GetDomain())
			assert.NoError(t, err)
			return wrapperspb.String("ch_1"), map[string]error{
				"declined": status.Error(codes.FailedPrecondition, "declined"), "cut short": context.DeadlineExceeded,
			}[req.GetDomain()]
		}, rpc.Config{Transactional: true})

		assert.Equal(t, codes.InvalidArgument, s.charge("", &request{Domain: "no key"}).status.Code(), "Transactional implies Required")
		for outcome, want := range map[string]codes.Code{"paid": codes.OK, "declined": codes.FailedPrecondition, "cut short": codes.DeadlineExceeded} {
			for range 2 {
				assert.Equal(t, want, s.charge(s.protocol+outcome, &request{Domain: outcome}).status.Code())
			}
		}
		var rows string
		require.NoError(t, db.QueryRow("select string_agg(outcome, ',') from charges").Scan(&rows))
		assert.Equal(t, "paid", rows)
		assert.EqualValues(t, 4, s.runs.Load(), "only the call that was cut short runs again")
	})
}

// These are golden: stores hold records like this one.
func TestTheStoredForm(t *testing.T) {
	eachProtocol(t, func(t *testing.T, s *service) {
		s.start(t, succeed, rpc.Config{})
		_, err := s.guard.Run(t.Context(), idempotency.Call{
			Front: "rpc", Key: "k", Endpoint: sha256.Sum256([]byte(charge)), Params: sha256.Sum256([]byte("\x12\x03eur")),
		}, func(context.Context) idempotency.Result {
			return idempotency.Result{Status: 200, Body: []byte("\x0a\x04ch_0"), Meta: []byte("\x1bgoogle.protobuf.StringValue\x01\x06Region\x02eu")}
		})
		require.NoError(t, err)
		got := s.charge("k", &request{Domain: "eur"})
		assert.Equal(t, "ch_0", got.value, got.status)
		assert.Equal(t, []string{"eu"}, got.metadata["region"])

		s.start(t, failWith(context.Canceled), rpc.Config{Scope: alice, Intent: &idempotency.Intent{}})
		got = s.charge("", &request{Domain: "eur", Metadata: map[string]string{"b": "2", "a": "1"}})
		assert.Equal(t, "460b759d6c4435ab9e0a21fb708abb04", got.refusal().GetMetadata()["id"], "the id of an intent")
	})
}

func TestABadConfigIsAnError(t *testing.T) {
	guard := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
	for want, cfg := range map[string]rpc.Config{
		`Config.Methods has "/pay.Payments/Chrage"`: {Methods: []string{"/pay.Payments/Chrage"}},
		`Config.Methods has "pay.Payments/Charge"`:  {Methods: []string{"pay.Payments/Charge"}},
		"streams":                                {Methods: []string{watch}},
		"NO_SIDE_EFFECTS":                        {Methods: []string{get}},
		`Config.KeyField is "requestId"`:         {KeyField: "requestId"},
		`Config.KeyField is "metadata"`:          {KeyField: "metadata", Methods: []string{charge}},
		"KeyField cannot go with Intent":         {KeyField: "reason", Scope: alice, Intent: &idempotency.Intent{}},
		"Config.Intent needs Scope":              {Intent: &idempotency.Intent{}},
		"Config.ReadBeforeWrite needs Reconcile": {ReadBeforeWrite: true},
		"Config.Resume":                          {Resume: time.Minute},
		"Config.TTL":                             {TTL: -1},
		"Transactional":                          {Transactional: true},
	} {
		_, err := idemgrpc.UnaryServerInterceptor(guard, idemgrpc.Config(cfg))
		assert.ErrorContains(t, err, want)
		_, err = idemconnect.NewInterceptor(guard, idemconnect.Config(cfg))
		assert.ErrorContains(t, err, want)
	}
	_, err := idemconnect.NewInterceptor(nil, idemconnect.Config{})
	assert.EqualError(t, err, "idemconnect: the guard is nil")
}
