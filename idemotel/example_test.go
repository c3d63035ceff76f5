package idemotel_test

import (
	"context"
	"fmt"
	"log"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
)

func ExampleNew() {
	ctx := context.Background()
	reader := sdkmetric.NewManualReader() // stands for your exporter
	observer, err := idemotel.New(idemotel.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Observer: observer})
	if err != nil {
		log.Fatal(err)
	}

	for range 3 {
		task := idempotency.Task[string, string]{Name: "pay_invoice", Key: "job-1", Params: "A-7"}
		if _, _, err := idempotency.Do(ctx, guard, task, func(context.Context, string) (string, error) { return "paid", nil }); err != nil {
			log.Fatal(err)
		}
	}

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Fatal(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name != "idempotency.attempts" {
			continue
		}
		for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
			if verdict, _ := point.Attributes.Value("verdict"); point.Value > 0 {
				fmt.Println(verdict.AsString(), point.Value)
			}
		}
	}
	// Unordered output:
	// ran 1
	// replayed 2
}
