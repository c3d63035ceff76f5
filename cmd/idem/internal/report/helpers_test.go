package report_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

const pay = "POST /payments"

type fields = map[string]string

// A tape is a journal of shadowed writes, a second apart unless it is told to wait.
type tape struct {
	idempotency.Journal
	entries []idempotency.Entry
	now     time.Duration
}

func (t *tape) Search(context.Context, idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	return func(yield func(idempotency.Entry, error) bool) {
		for _, e := range t.entries {
			if !yield(e, nil) {
				return
			}
		}
	}
}

func short(v ...any) string { return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, v...))) }

type option func(*idempotency.Entry)

func lost(e *idempotency.Entry)    { e.Shadow.Delivered = false }
func partial(e *idempotency.Entry) { e.Shadow.Partial = true }

func caller(name string) option  { return func(e *idempotency.Entry) { e.Shadow.Caller = name } }
func hashKey(name string) option { return func(e *idempotency.Entry) { e.Shadow.HashKey = name } }
func status(code int) option     { return func(e *idempotency.Entry) { e.Status = code } }

func key(key string) option {
	return func(e *idempotency.Entry) { e.ID, e.Shadow.KeyFrom = idempotency.RecordID("", key), "caller" }
}

func tool(e *idempotency.Entry) {
	e.Front, e.Status, e.ID, e.Shadow.KeyFrom = "mcp", 0, idempotency.RecordID("", e.Shadow.Fingerprint), "content"
}

func (t *tape) write(operation string, values fields, options ...option) {
	t.now += time.Second
	e := idempotency.Entry{
		Time: time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC).Add(t.now), Attempt: fmt.Sprint(len(t.entries)), Front: "http",
		Operation: operation, Verdict: idempotency.VerdictShadowed, Status: 201, Duration: time.Millisecond,
		Shadow: &idempotency.Shadow{Fingerprint: short(operation, values), Effect: "done", Delivered: true, Fields: fields{}},
	}
	for name, value := range values {
		e.Shadow.Fields[name] = short(value)
	}
	for _, o := range options {
		o(&e)
	}
	t.entries = append(t.entries, e)
}

// agent pays 40 invoices of one amount. Every fifth answer is lost, and its retry changes these fields.
func (t *tape) agent(operation string, changing []string, options ...option) {
	for range 8 {
		for i := range 5 {
			values := fields{"bill": fmt.Sprint(len(t.entries)), "sum": "500"}
			attempt := func(more ...option) {
				for _, name := range changing {
					values[name] = t.now.String()
				}
				t.write(operation, values, slices.Concat(options, more)...)
			}
			if i == 0 {
				attempt(lost)
			}
			attempt()
		}
	}
}

var reworded = []string{"body", "sent_at"}

// read returns the report, and its suggestion, which must load without a warning and be safe for a terminal.
func (t *tape) read(tb testing.TB) (report.Report, *config.Config) {
	tb.Helper()
	r, err := report.Build(tb.Context(), t, idempotency.Query{})
	require.NoError(tb, err)
	text := r.Config()
	c, err := config.Parse("suggested", []byte(text))
	require.NoError(tb, err, text)
	require.Empty(tb, c.Warnings)
	require.LessOrEqual(tb, len(text), 1<<20)
	require.False(tb, strings.ContainsAny(text, "\x1b\r\u202e\u2028\u0085"))
	return r, c
}

// ignored returns what a config's intents ignore, by route and tool.
func ignored(c *config.Config) map[string][]string {
	all := map[string][]string{}
	for _, r := range c.Routes {
		if r.Intent != nil {
			all[r.Match] = r.Intent.Ignore
		}
	}
	for name, t := range maps.All(c.MCP.Tools) {
		if t.Intent != nil {
			all[name] = t.Intent.Ignore
		}
	}
	return all
}
