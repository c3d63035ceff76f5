// Command agent shows why a tool backend needs intents. A scripted agent wants
// to send one email through a slow mail service. It times out, retries, rewords
// its text and restarts: first against the bare service, then behind the guard.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"text/tabwriter"
	"time"

	"github.com/idempotency/idempotency"
)

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "agent:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer) error {
	fmt.Fprintln(out, "Unprotected")
	if err := play(ctx, out, func(h http.Handler) http.Handler { return h }); err != nil {
		return err
	}

	dir, err := os.MkdirTemp("", "agent-example-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	journal, err := idempotency.OpenFileJournal(filepath.Join(dir, "journal.jsonl"), idempotency.FileJournalConfig{})
	if err != nil {
		return err
	}
	defer journal.Close()
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Journal: journal, Wait: time.Minute})
	if err != nil {
		return err
	}

	fmt.Fprintln(out, "\nProtected: the recipient and the order make the intent, and the wording is ignored")
	once := guard.Middleware(idempotency.Route{
		Scope:  idempotency.SingleCaller,
		Intent: &idempotency.Intent{Name: "send_email", Fields: []string{"to", "order"}, Ignore: []string{"text"}},
	})
	if err := errors.Join(play(ctx, out, once), guard.Shutdown(ctx)); err != nil {
		return err
	}

	fmt.Fprintln(out, "\nJournal")
	return printJournal(ctx, out, journal)
}

// play runs the agent's script against a new mail service.
func play(ctx context.Context, out io.Writer, protect func(http.Handler) http.Handler) error {
	mail := newMailService()
	server := httptest.NewServer(mail.front(protect(mail)))
	err := runScript(ctx, out, server, mail)
	mail.catchUp()
	server.Close() // waits for the requests that the agent gave up on
	fmt.Fprintf(out, "  emails sent: %d\n", mail.sent.Load())
	return err
}

func printJournal(ctx context.Context, out io.Writer, journal idempotency.Journal) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	attempts, effects := map[string]bool{}, 0
	for e, err := range journal.Search(ctx, idempotency.Query{Fields: map[string]string{"order": order}}) {
		if err != nil {
			return err
		}
		fmt.Fprintf(table, "  %s\tattempt %.8s\t%s\tto=%q order=%q\n",
			e.Time.Format("15:04:05.000"), e.Attempt, e.Verdict, e.Fields["to"], e.Fields["order"])
		attempts[e.Attempt] = true
		if e.Verdict == idempotency.VerdictRan {
			effects++
		}
	}
	fmt.Fprintf(table, "  attempts: %d, effects: %d\n", len(attempts), effects)
	return table.Flush()
}
