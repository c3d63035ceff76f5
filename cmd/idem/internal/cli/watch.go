package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/notice"
)

const (
	minWatchPause, maxWatchPause = 100 * time.Millisecond, 24 * time.Hour

	// turnRounds is for how many pauses a turn outlasts a process that was killed.
	turnRounds  = 3
	turnTimeout = 2 * time.Second
)

// watchFlags set up the watcher of a command that serves.
type watchFlags struct {
	every  time.Duration
	notify string
}

func (f *watchFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.DurationVar(&f.every, "watch", time.Minute, "the pause between two searches for unknown outcomes; 0 for none")
	flags.StringVar(&f.notify, "notify", "", "the `URL` to post a JSON notice of each unknown outcome to, such as a chat's webhook")
	fromEnvironment(flags, "watch", "notify")
}

func (f *watchFlags) config() (idempotency.WatchConfig, error) {
	cfg := idempotency.WatchConfig{Every: f.every}
	switch {
	case f.every != 0 && (f.every < minWatchPause || f.every > maxWatchPause):
		return cfg, fmt.Errorf("--watch is %v: want 0, or from 100ms to 24h", f.every)
	case f.notify == "":
		return cfg, nil
	case f.every == 0:
		return cfg, errors.New("--notify is set, but --watch is 0, so no notice would be sent")
	}
	hook, err := notice.NewWebhook(f.notify)
	if err != nil {
		return cfg, fmt.Errorf("--notify: %w", err)
	}
	cfg.Notify = hook.Post
	return cfg, nil
}

// start runs watch, unless watching is off. stop waits until it has returned.
func (f *watchFlags) start(ctx context.Context, watch func(context.Context)) (stop func()) {
	if f.every == 0 {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		watch(ctx)
	}()
	return func() { cancel(); <-done }
}

func watchAndLog(ctx context.Context, guard *idempotency.Guard, cfg idempotency.WatchConfig, log *slog.Logger) {
	if err := guard.Watch(ctx, cfg); err != nil {
		log.LogAttrs(ctx, slog.LevelError, "the watcher could not start", slog.Any("error", err))
	}
}

// inTurn runs watch only while no other process on the store does so for the same
// --notify. A hundred stdio servers on one file would else each send every notice.
//
// The turn is a finished record, which nothing lists or journals. No caller's scope
// has a carriage return, so no key leads to it.
func (f *watchFlags) inTurn(ctx context.Context, store idempotency.Store, watch func(context.Context)) {
	turn := idempotency.Write{ID: idempotency.RecordID("\rwatch", f.notify), Data: []byte("turn"), TTL: turnRounds * f.every}
	rand.Read(turn.Owner[:])
	var stop func() // nil unless it is our turn
	for ctx.Err() == nil {
		switch ours := takeTurn(ctx, store, turn); {
		case ours && stop == nil:
			stop = f.start(ctx, watch)
		case !ours && stop != nil:
			stop()
			stop = nil
		}
		select {
		case <-time.After(f.every):
		case <-ctx.Done():
		}
	}
	if stop != nil {
		stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), turnTimeout)
		defer cancel()
		_ = store.Forget(ctx, turn.ID, turn.Owner) // or else it expires
	}
}

// takeTurn takes or renews a turn, and only reads while that is another's. If the
// store fails it reports true: a notice had better come twice than never.
func takeTurn(ctx context.Context, store idempotency.Store, turn idempotency.Write) bool {
	ctx, cancel := context.WithTimeout(ctx, turnTimeout)
	defer cancel()
	if held, err := store.Get(ctx, turn.ID); err == nil {
		if held.Owner != turn.Owner {
			return false
		}
		_ = store.Forget(ctx, turn.ID, turn.Owner) // so that its time starts anew
	}
	return !errors.Is(store.Finish(ctx, turn), idempotency.ErrNotOwner)
}
