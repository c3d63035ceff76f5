package idempotency_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

// The reasons come from the table that the other fronts obey, so that Do cannot fall behind it.
func TestAStepThatReturnsAnotherGuardsDoubtHasNoFallback(t *testing.T) {
	var codes []string
	for _, r := range effect.Table {
		if r.Effect == effect.Unknown {
			codes = append(codes, r.Refusals...)
		}
	}
	require.NotEmpty(t, codes)
	for _, code := range codes {
		t.Run(code, func(t *testing.T) {
			g, err := idempotency.New(memory(), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
			require.NoError(t, err)
			type task = idempotency.Task[string, string]
			for range 2 {
				_, _, err = idempotency.Do(t.Context(), g, task{Name: "pay", Key: "k", Resume: time.Hour}, func(ctx context.Context, _ string) (string, error) {
					idempotency.Step(ctx, task{Name: "first bank"}, func(context.Context, string) (string, error) {
						return "", fmt.Errorf("bank: %w", &idempotency.Error{Code: code})
					})
					return idempotency.Step(ctx, task{Name: "second bank"}, func(context.Context, string) (string, error) {
						t.Error("the second bank paid too")
						return "paid", nil
					})
				})
				assert.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
			}
		})
	}
}

func TestABrokenHTTP2ExchangeLeavesTheOutcomeUnknown(t *testing.T) {
	type connKey struct{}
	for name, breakOff := range map[string]func(*http.Request){
		"a reset stream": func(*http.Request) { panic(http.ErrAbortHandler) },
		"a GOAWAY": func(r *http.Request) {
			conn := r.Context().Value(connKey{}).(net.Conn)
			conn.Write([]byte("\x00\x00\x08\x07\x00\x00\x00\x00\x00" + "\x00\x00\x00\x01\x00\x00\x00\x00")) // after stream 1, with no error
			conn.Close()
		},
	} {
		for _, inBody := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", in the body: ", inBody), func(t *testing.T) {
				server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if inBody {
						io.WriteString(w, "{")
						w.(http.Flusher).Flush()
					}
					breakOff(r)
				}))
				server.EnableHTTP2 = true
				server.Config.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
					return context.WithValue(ctx, connKey{}, conn)
				}
				server.StartTLS()
				defer server.Close()
				g := newGuard(t, memory(), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
				_, _, err := idempotency.Do(t.Context(), g, idempotency.Task[string, []byte]{Name: "pay", Key: "k"}, func(context.Context, string) ([]byte, error) {
					resp, err := server.Client().Post(server.URL, "", nil)
					if err != nil {
						return nil, err
					}
					defer resp.Body.Close()
					return io.ReadAll(resp.Body)
				})
				info, lookupErr := g.Lookup(t.Context(), idempotency.RecordID("", "k"))
				require.NoError(t, lookupErr)
				assert.Equal(t, idempotency.StateUnknown, info.State, err)
			})
		}
	}
}

func TestOnlyAnRPCCodeThatBlamesTheRequestFreesARoutesDerivedKey(t *testing.T) {
	for answer, wantRuns := range map[string]int{"3": 2, "6": 1, "8": 1, "13": 1, "invalid_argument": 2, "resource_exhausted": 1} {
		runs := 0
		route := idempotency.Route{Intent: &idempotency.Intent{}, Scope: func(*http.Request) string { return "alice" }}
		h := newGuard(t, memory(), idempotency.Config{}).Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			runs++
			if status := map[string]int{"invalid_argument": 400, "resource_exhausted": 429}[answer]; status != 0 {
				w.WriteHeader(status)
				fmt.Fprintf(w, `{"code":%q}`, answer)
				return
			}
			w.Header().Set("Grpc-Status", answer)
		}))
		for range 2 {
			serve(h, post("/pay.Payments/Charge", "", "{}", "Connect-Protocol-Version", "1"))
		}
		assert.Equal(t, wantRuns, runs, answer)
	}
}
