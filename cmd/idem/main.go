// Command idem makes retried writes safe in front of a backend that has no
// idempotency keys, and tells an operator what became of them. See "idem --help".
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		// This one stays caught, since a terminal that closes can send it twice.
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP)
	}
	context.AfterFunc(ctx, stop) // the first signal drains, and the second kills
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
