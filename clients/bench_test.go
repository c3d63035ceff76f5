package clients

import (
	"context"
	"database/sql"
	"fmt"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// Each program takes the number of calls and the fields, and prints the milliseconds of its first call and of each later one.
const (
	nodeCalls = `
const [n, ...fields] = process.argv.slice(1);
const refund = new (require("idem-once").Idem)().once({ name: "refund", fields }, () => "done");
(async () => {
  const began = performance.now();
  await refund({ order: "first" });
  const started = performance.now();
  for (let i = 0; i < n; i++) await refund({ order: String(i) });
  console.log(started - began, (performance.now() - started) / n);
})();`
	pythonCalls = `
import sys, time, idem_once
@idem_once.Idem().once(fields=sys.argv[2:])
def refund(order): return "done"
n, began = int(sys.argv[1]), time.perf_counter()
refund("first")
started = time.perf_counter()
for i in range(n): refund(str(i))
print((started - began) * 1e3, (time.perf_counter() - started) * 1e3 / n)`
)

// BenchmarkCall makes first runs, one at a time, on a new SQLite file with its journal.
func BenchmarkCall(b *testing.B) {
	b.Run("Do", benchmarkDo)
	for _, fields := range [][]string{{"order"}, nil} {
		run := func(b *testing.B, program string, args ...string) {
			var first, each float64
			_, err := fmt.Sscan(inCheckout(b, "typescript").run(program, append(append(args, strconv.Itoa(b.N)), fields...)...), &first, &each)
			require.NoError(b, err)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(each, "ms/call")
			b.ReportMetric(first, "ms/first-call")
		}
		b.Run(fmt.Sprint("TypeScript/fields=", len(fields)), func(b *testing.B) { run(b, node(b), "-e", nodeCalls) })
		b.Run(fmt.Sprint("Python/fields=", len(fields)), func(b *testing.B) { run(b, python(b), "-c", pythonCalls) })
	}
}

func benchmarkDo(b *testing.B) {
	db, err := sql.Open("sqlite", filepath.Join(b.TempDir(), "idem.db"))
	require.NoError(b, err)
	defer db.Close()
	store, err := sqlstore.NewSQLite(b.Context(), db, sqlstore.Config{})
	require.NoError(b, err)
	guard, err := idempotency.New(store, idempotency.Config{Journal: store.Journal()})
	require.NoError(b, err)
	task := idempotency.Task[map[string]string, string]{Name: "refund", Scope: "one", Intent: &idempotency.Intent{Fields: []string{"order"}}}
	began := time.Now()
	for i := range b.N {
		task.Params = map[string]string{"order": strconv.Itoa(i)}
		_, _, err := idempotency.Do(b.Context(), guard, task, func(context.Context, map[string]string) (string, error) { return "done", nil })
		require.NoError(b, err)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(time.Since(began).Seconds()*1e3/float64(b.N), "ms/call")
}
