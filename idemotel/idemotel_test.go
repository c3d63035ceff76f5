package idemotel_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
)

// A slowStore takes 20 ms to claim, and cannot save while it is down.
type slowStore struct {
	idempotency.Store
	down atomic.Bool
}

func (s *slowStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	time.Sleep(20 * time.Millisecond)
	return s.Store.Claim(ctx, w)
}

func (s *slowStore) Finish(ctx context.Context, w idempotency.Write) error {
	if s.down.Load() {
		return errors.New("db.internal is down")
	}
	return s.Store.Finish(ctx, w)
}

type service struct {
	store   *slowStore
	guard   *idempotency.Guard
	handler http.Handler
}

// newService guards a handler that takes two seconds, and loses track at /lost.
func newService(t *testing.T, cfg idemotel.Config) service {
	observer, err := idemotel.New(cfg)
	require.NoError(t, err)
	s := service{store: &slowStore{Store: idempotency.NewMemoryStore(idempotency.MemoryConfig{})}}
	s.guard, err = idempotency.New(s.store, idempotency.Config{Observer: observer, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.guard.Shutdown(context.WithoutCancel(t.Context()))) })
	s.handler = s.guard.Middleware(idempotency.Route{Required: true})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		time.Sleep(2 * time.Second)
		if r.URL.Path == "/lost" {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		}
	}))
	return s
}

func (s service) post(ctx context.Context, path, key string) {
	r := httptest.NewRequestWithContext(ctx, http.MethodPost, path, strings.NewReader("{}"))
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	s.handler.ServeHTTP(httptest.NewRecorder(), r)
}

func newReader() (*sdkmetric.ManualReader, idemotel.Config) {
	reader := sdkmetric.NewManualReader()
	return reader, idemotel.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
}

func collect[T metricdata.Aggregation](t *testing.T, reader sdkmetric.Reader, name, unit string) (data T) {
	t.Helper()
	var all metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &all))
	require.Len(t, all.ScopeMetrics, 1)
	for _, m := range all.ScopeMetrics[0].Metrics {
		if m.Name == name {
			assert.Equal(t, unit, m.Unit)
			return m.Data.(T)
		}
	}
	require.FailNow(t, "no such metric", name)
	return data
}

// sums and seconds go by all of a series' labels, so that one too many is noticed.
func sums(t *testing.T, reader sdkmetric.Reader, name, unit string) map[string]int64 {
	got := map[string]int64{}
	for _, p := range collect[metricdata.Sum[int64]](t, reader, name, unit).DataPoints {
		got[p.Attributes.Encoded(attribute.DefaultEncoder())] = p.Value
	}
	return got
}

func seconds(t *testing.T, reader sdkmetric.Reader, name string) map[string]float64 {
	got := map[string]float64{}
	for _, p := range collect[metricdata.Histogram[float64]](t, reader, name, "s").DataPoints {
		got[p.Attributes.Encoded(attribute.DefaultEncoder())] = p.Sum
		assert.InDelta(t, 0, p.Bounds[0], .001)
		assert.Positive(t, p.Bounds[0], "the SDK's default buckets are for milliseconds")
	}
	return got
}

func TestAttemptsAreCountedByVerdictAndFront(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, cfg := newReader()
		s := newService(t, cfg)
		for _, r := range [][2]string{{"/pay", "a"}, {"/pay", "a"}, {"/pay", "b"}, {"/other", "a"}, {"/pay", ""}, {"/lost", "c"}, {"/lost", "c"}, {"/lost", "c"}} {
			s.post(t.Context(), r[0], r[1])
		}
		call := idempotency.Call{Front: "job", Key: "d", Fields: map[string]string{"invoice": "A-7"}}
		_, err := s.guard.Run(t.Context(), call, func(context.Context) idempotency.Result { return idempotency.Result{Status: 200} })
		require.NoError(t, err)

		got := sums(t, reader, "idempotency.attempts", "{attempt}")
		assert.Contains(t, got, "front=job,verdict=unknown")
		maps.DeleteFunc(got, func(_ string, n int64) bool { return n == 0 })
		assert.Equal(t, map[string]int64{
			"front=http,verdict=ran": 2, "front=http,verdict=replayed": 1,
			"front=http,verdict=request_mismatch": 1, "front=http,verdict=key_missing": 1,
			"front=http,verdict=unknown": 1, "front=http,verdict=outcome_unknown": 2,
			"front=job,verdict=ran": 1,
		}, got)
	})
}

func TestEveryVerdictIsAtZeroBeforeTheFirstAttempt(t *testing.T) {
	reader, cfg := newReader()
	newService(t, cfg)
	got := sums(t, reader, "idempotency.attempts", "{attempt}")
	for _, front := range []string{"http", "do", "mcp"} {
		for _, verdict := range []string{"ran", "replayed", "reconciled", "no_effect", "unknown", "interrupted", "outcome_unknown", "key_missing", "response_not_kept"} {
			assert.Contains(t, got, "front="+front+",verdict="+verdict)
		}
	}
	for series, n := range got {
		assert.Zero(t, n, series)
	}
}

func TestALossIsCountedFromZeroAndTakesNoTime(t *testing.T) {
	const series = "front=store,verdict=records_lost"
	reader, cfg := newReader()
	o, err := idemotel.New(cfg)
	require.NoError(t, err)
	assert.Contains(t, sums(t, reader, "idempotency.attempts", "{attempt}"), series)
	o.Attempt(t.Context(), idempotency.Entry{Front: "http", Verdict: idempotency.VerdictRan})
	o.Attempt(t.Context(), idempotency.Entry{Front: "store", Verdict: idempotency.VerdictRecordsLost, Duration: time.Hour})
	assert.EqualValues(t, 1, sums(t, reader, "idempotency.attempts", "{attempt}")[series])
	assert.NotContains(t, seconds(t, reader, "idempotency.attempt.duration"), series)
}

func TestUnsettledRecordsAreCountedByEachRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, cfg := newReader()
		s := newService(t, cfg)
		s.post(t.Context(), "/lost", "a")
		go s.guard.Watch(t.Context(), idempotency.WatchConfig{})
		time.Sleep(150 * time.Second)
		assert.Equal(t, map[string]int64{"": 1}, sums(t, reader, "idempotency.unsettled", "{record}"))
	})
}

func TestDurationsAreInSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, cfg := newReader()
		s := newService(t, cfg)
		s.post(t.Context(), "/pay", "a")
		s.post(t.Context(), "/pay", "a")
		assert.InDeltaMapValues(t, map[string]float64{"front=http,verdict=ran": 2.02, "front=http,verdict=replayed": .02},
			seconds(t, reader, "idempotency.attempt.duration"), 1e-9)
		assert.InDeltaMapValues(t, map[string]float64{"failed=false,operation=claim": .04, "failed=false,operation=finish": 0},
			seconds(t, reader, "idempotency.store.duration"), 1e-9)
	})
}

func TestPendingSavesOfSeveralGuardsAddUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, cfg := newReader()
		services := []service{newService(t, cfg), newService(t, cfg)}
		pending := func() map[string]int64 { return sums(t, reader, "idempotency.pending_saves", "{save}") }
		assert.Equal(t, map[string]int64{"": 0}, pending())
		for _, s := range services {
			s.store.down.Store(true)
			s.post(t.Context(), "/pay", "a")
			s.post(t.Context(), "/pay", "b")
		}
		assert.Equal(t, map[string]int64{"": 4}, pending())
		assert.Contains(t, seconds(t, reader, "idempotency.store.duration"), "failed=true,operation=finish")
		for _, s := range services {
			s.store.down.Store(false)
		}
		time.Sleep(time.Minute)
		assert.Equal(t, map[string]int64{"": 0}, pending())
	})
}

func TestTheRequestsSpanGetsTheVerdictAndIDs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, cfg := newReader()
		s := newService(t, cfg)
		spans := tracetest.NewSpanRecorder()
		tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans), sdktrace.WithSampler(sdktrace.AlwaysSample())).Tracer("test")
		id := idempotency.RecordID("", "a").String()
		for i, c := range []struct {
			key  string
			want map[attribute.Key]string
		}{
			{"a", map[attribute.Key]string{"idempotency.verdict": "ran", "idempotency.record.id": id}},
			{"a", map[attribute.Key]string{"idempotency.verdict": "replayed", "idempotency.record.id": id}},
			{"", map[attribute.Key]string{"idempotency.verdict": "key_missing"}},
		} {
			ctx, span := tracer.Start(t.Context(), "POST /pay")
			s.post(ctx, "/pay", c.key)
			span.End()
			require.Len(t, spans.Ended(), i+1)
			got := map[attribute.Key]string{}
			for _, a := range spans.Ended()[i].Attributes() {
				got[a.Key] = a.Value.AsString()
			}
			assert.Regexp(t, `^[0-9a-f]{32}$`, got["idempotency.attempt.id"])
			delete(got, "idempotency.attempt.id")
			assert.Equal(t, c.want, got)
		}
	})
}

func TestTheGlobalProviderIsTheDefault(t *testing.T) {
	reader, cfg := newReader()
	otel.SetMeterProvider(cfg.MeterProvider)
	newService(t, idemotel.Config{}).post(t.Context(), "/pay", "")
	assert.EqualValues(t, 1, sums(t, reader, "idempotency.attempts", "{attempt}")["front=http,verdict=key_missing"])
}
