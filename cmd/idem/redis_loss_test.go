//go:build unix

package main_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestAFlushedRedisIsToldOfInTheLogAMetricANoticeAndEveryAnswer(t *testing.T) {
	t.Parallel()
	b, dir, server := newBank(t), t.TempDir(), testenv.StartRedis(t)
	chat, nextNotice := newChat(t)
	store := "redis://" + server.Addr
	idem := startWatching(t, dir, "{scope: single, routes: [{match: POST /v1/payments, labels: [invoice]}]}", b.URL, chat, "--store", store)
	ask := func(args ...string) string { return runWithKeys(t, dir, []string{"IDEM_STORE=" + store}, args...) }
	const counted = `verdict="records_lost"} `
	require.Regexp(t, "^20", payKeyed(idem, "A-7", ""))
	assert.Contains(t, metricsOf(idem), counted+"0")
	assert.Contains(t, ask("find", "invoice=A-7"), "twice? No.")

	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer client.Close()
	require.NoError(t, client.FlushAll(t.Context()).Err())
	notice := nextNotice()
	assert.Equal(t, "records_lost", notice.Finding)
	soon(t, func() bool { return strings.Contains(metricsOf(idem), counted+"1") })
	assert.Equal(t, 1, strings.Count(idem.Log(), "the store has lost records;"))
	payKeyed(idem, "A-7", "")
	assert.Equal(t, 1, b.count("A-7"))

	loss := regexp.MustCompile(`idem show (\w+)`).FindStringSubmatch(notice.Text)[1]
	assert.Regexp(t, loss+" +loss", ask("list"))
	assert.Contains(t, ask("resolve", loss, "--acknowledge", "--reason", "audited"), "is acknowledged")
	assert.Regexp(t, `^No records in the store \S+\n$`, ask("list"))
	assert.Contains(t, ask("find", "invoice=A-7"), "twice? Cannot tell.")
}
