// Package idemotel reports what a guard does to OpenTelemetry: metrics, and
// attributes on the request's span.
package idemotel

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// Config sets up an observer. The zero value is ready for use. There is no
// tracer provider, since the observer starts no spans.
type Config struct {
	// MeterProvider gets the metrics. The default is the global one, which may be
	// set later.
	MeterProvider metric.MeterProvider
}

// New returns an observer for [idempotency.Config.Observer]. Give each guard
// its own; their metrics add up. It is an [idempotency.WatchObserver] too.
func New(cfg Config) (idempotency.Observer, error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	meter := cfg.MeterProvider.Meter("github.com/idempotency/idempotency/idemotel")
	var (
		o    observer
		errs [6]error
	)
	o.attempts, errs[0] = meter.Int64Counter("idempotency.attempts", metric.WithUnit("{attempt}"),
		metric.WithDescription("Attempts, by what the guard did with them."))
	// From a replay out of memory to the default Timeout.
	o.attemptTime, errs[1] = meter.Float64Histogram("idempotency.attempt.duration", metric.WithUnit("s"),
		metric.WithDescription("Time from an attempt's arrival to its verdict."),
		metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 120, 300))
	// From a store on the same host to past the default StoreTimeout.
	o.storeTime, errs[2] = meter.Float64Histogram("idempotency.store.duration", metric.WithUnit("s"),
		metric.WithDescription("Time that a call to the store took."),
		metric.WithExplicitBucketBoundaries(.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10))
	o.pending, errs[3] = meter.Int64UpDownCounter("idempotency.pending_saves", metric.WithUnit("{save}"),
		metric.WithDescription("Writes to the store that failed and wait to be retried."))
	o.unsettled, errs[4] = meter.Int64UpDownCounter("idempotency.unsettled", metric.WithUnit("{record}"),
		metric.WithDescription("Records that need someone, at the watcher's last round."))
	o.unsettledAge, errs[5] = meter.Float64Gauge("idempotency.unsettled.age", metric.WithUnit("s"),
		metric.WithDescription("Age of the oldest record that needs someone, at the watcher's last round."))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, fmt.Errorf("idemotel: create the instruments: %w", err)
	}
	o.pending.Add(context.Background(), 0)
	for _, front := range []string{"http", "do", "mcp"} {
		o.startSeries(front)
	}
	return &o, nil
}

type observer struct {
	attempts    metric.Int64Counter
	attemptTime metric.Float64Histogram
	storeTime   metric.Float64Histogram
	pending     metric.Int64UpDownCounter

	unsettled    metric.Int64UpDownCounter
	unsettledAge metric.Float64Gauge

	lastPending, lastUnsettled atomic.Int64
	fronts                     sync.Map // the names of those seen so far
}

func (o *observer) Attempt(ctx context.Context, e idempotency.Entry) {
	if e.Verdict == idempotency.VerdictRecordsLost {
		// Its duration is that of the lost period, and no request's span is its own.
		o.attempts.Add(ctx, 1, attemptLabels(e.Front, e.Verdict))
		return
	}
	if _, seen := o.fronts.Load(e.Front); !seen {
		// For a front that New does not know, or a global provider that was set after it.
		o.fronts.Store(e.Front, nil)
		o.startSeries(e.Front)
	}
	labels := attemptLabels(e.Front, e.Verdict)
	o.attempts.Add(ctx, 1, labels)
	o.attemptTime.Record(ctx, e.Duration.Seconds(), labels)

	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() {
		return
	}
	span.SetAttributes(
		attribute.String("idempotency.verdict", string(e.Verdict)),
		attribute.String("idempotency.attempt.id", e.Attempt),
	)
	if !e.ID.IsZero() {
		span.SetAttributes(attribute.String("idempotency.record.id", e.ID.String()))
	}
}

// startSeries starts every verdict of a front at zero, and the store's losses. A series that first
// appears at one shows no increase, which would hide each process's first unknown outcome.
func (o *observer) startSeries(front string) {
	start := func(v idempotency.Verdict) { o.attempts.Add(context.Background(), 0, attemptLabels(front, v)) }
	for _, v := range []idempotency.Verdict{
		idempotency.VerdictRan, idempotency.VerdictNoEffect, idempotency.VerdictUnknown, idempotency.VerdictInterrupted,
		idempotency.VerdictReplayed, idempotency.VerdictReconciled,
	} {
		start(v)
	}
	o.attempts.Add(context.Background(), 0, attemptLabels(entryjson.FrontStore, idempotency.VerdictRecordsLost))
	for _, rule := range effect.Table {
		for _, code := range rule.Refusals {
			start(idempotency.Verdict(code))
		}
	}
}

func attemptLabels(front string, verdict idempotency.Verdict) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(attribute.String("front", front), attribute.String("verdict", string(verdict))))
}

func (o *observer) StoreCall(ctx context.Context, op string, took time.Duration, err error) {
	labels := attribute.NewSet(attribute.Bool("failed", err != nil), attribute.String("operation", op))
	o.storeTime.Record(ctx, took.Seconds(), metric.WithAttributeSet(labels))
}

// PendingSaves reports the change, not the level, so that guards add up.
func (o *observer) PendingSaves(n int) {
	o.pending.Add(context.Background(), int64(n)-o.lastPending.Swap(int64(n)))
}

// Unsettled starts its series with the first round: a zero before that would be a guess.
func (o *observer) Unsettled(count int, oldest time.Duration) {
	o.unsettled.Add(context.Background(), int64(count)-o.lastUnsettled.Swap(int64(count)))
	o.unsettledAge.Record(context.Background(), oldest.Seconds())
}
