package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/notice"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
)

const minWatchPause, maxWatchPause = 100 * time.Millisecond, 24 * time.Hour

// watchFlags set up the watcher of a command that serves.
type watchFlags struct {
	every   time.Duration
	notify  string
	webhook *notice.Webhook // at notify, once checked
}

func (f *watchFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.DurationVar(&f.every, "watch", time.Minute, "the pause between two searches for unknown outcomes; 0 for none")
	flags.StringVar(&f.notify, "notify", "", "the `URL` to post a JSON notice of each unknown outcome to, such as a chat's webhook")
	fromEnvironment(flags, "watch", "notify")
}

// check reads the flags, before anything is opened.
func (f *watchFlags) check() (err error) {
	switch {
	case f.every != 0 && (f.every < minWatchPause || f.every > maxWatchPause):
		return fmt.Errorf("--watch is %v: want 0, or from 100ms to 24h", f.every)
	case f.notify == "":
		return nil
	case f.every == 0:
		return errors.New("--notify is set, but --watch is 0, so no notice would be sent")
	}
	if f.webhook, err = notice.NewWebhook(f.notify); err != nil {
		return fmt.Errorf("--notify: %w", err)
	}
	return nil
}

// start runs the watcher, unless watching is off. stop waits until it has returned.
func (f *watchFlags) start(cmd *cobra.Command, b *backend.Backend, guard *idempotency.Guard, lookUps proxy.LookUps) (stop func()) {
	if f.every == 0 {
		return func() {}
	}
	cfg := idempotency.WatchConfig{Every: f.every, Reconcile: lookUps}
	if f.webhook != nil {
		f.webhook.Sealed = b.Keyring != nil
		cfg.Notify, cfg.NotifyBurst = f.webhook.Post, f.webhook.PostBurst
	}
	ctx, cancel := context.WithCancel(cmd.Context())
	log, done := newLogger(cmd), make(chan struct{})
	go func() {
		defer close(done)
		if err := guard.Watch(ctx, cfg); err != nil {
			log.LogAttrs(ctx, slog.LevelError, "the watcher could not start", slog.Any("error", err))
		}
	}()
	return func() { cancel(); <-done }
}
