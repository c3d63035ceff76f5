//go:build unix

package main_test

import (
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// BenchmarkWatchersShareOfRedis reports the share of a minute that Redis spends in the
// commands of a watcher that is in the middle of a round, over a million finished records.
func BenchmarkWatchersShareOfRedis(b *testing.B) {
	ctx, server, dir := b.Context(), testenv.StartRedis(b), b.TempDir()
	client := server.Client()
	args := []string{"proxy", "--upstream", newBank(b).URL, "--name", "bank", "--store", "redis://" + server.Addr}
	require.Equal(b, "201 payment 1", payKeyed(testenv.StartIdem(b, dir, append(args, "--watch", "0")...), "A-7", ""))
	record := client.RandomKey(ctx).Val()
	for from := 0; from < 1e6; from += 1e4 {
		require.NoError(b, client.Eval(ctx, `for i = ARGV[1], ARGV[1] + 9999 do
			redis.call('COPY', KEYS[1], string.sub(KEYS[1], 1, -9) .. string.format('%08x', i)) end return 1`, []string{record}, from).Err())
	}
	require.GreaterOrEqual(b, client.DBSize(ctx).Val(), int64(1e6))

	testenv.StartIdem(b, dir, args...)
	require.NoError(b, client.ConfigResetStat(ctx).Err())
	for b.Loop() {
		time.Sleep(time.Minute)
	}
	stats, busy := client.Info(ctx, "commandstats").Val(), 0.0
	for _, m := range regexp.MustCompile(`,usec=(\d+)`).FindAllStringSubmatch(stats, -1) {
		usec, err := strconv.ParseFloat(m[1], 64)
		require.NoError(b, err)
		busy += usec
	}
	b.Log(stats)
	b.ReportMetric(100*busy/float64(b.Elapsed().Microseconds()), "%busy")
}
