package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/settings"
)

const defaultStore = "sqlite:idem.db"

// storeFlags say where the records and the journal are.
type storeFlags struct{ backend.Options }

func (f *storeFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.Store, "store", defaultStore,
		"the `PLACE` of the records: sqlite:PATH, postgres://…, redis://…, redis+cluster://…, redis+sentinel://…, memory[?max_bytes=1GiB], or mcp for that of stdio servers and idem run")
	flags.StringVar(&f.Journal, "journal", "",
		"the `PLACE` of the journal: file:PATH, sqlite:PATH, postgres://… or off (default: in a SQL store, else the file "+backend.DefaultJournalFile+", which stdio servers, idem run and idem serve keep in the state directory)")
	flags.Func("seal-keys-file", "the `FILE` of the keys that seal records, if they are not in $"+backend.KeysVariable+"; the first seals, and all open",
		func(path string) error {
			if f.SealKeysFile = path; path == "" {
				return errors.New("name a file")
			}
			return nil
		})
	fromEnvironment(flags, "store", "journal")
}

// registerSeal is for a command that writes records.
func (f *storeFlags) registerSeal(cmd *cobra.Command) {
	// Not from the environment, where a stray variable would turn sealing off.
	cmd.Flags().BoolFunc("seal", "with =false, open sealed records but seal none (default: seal if there are keys)", func(text string) error {
		seal, err := strconv.ParseBool(text)
		if f.Seal = &seal; err != nil {
			return errors.New("want true or false")
		}
		return nil
	})
}

// useStateDir keeps the defaults out of the directory that the caller happens to be in.
func (f *storeFlags) useStateDir(cmd *cobra.Command) error {
	if !cmd.Flags().Changed("store") {
		f.Store = backend.MCPStore
	}
	if f.Journal != "" || backend.HoldsJournal(f.Store) {
		return nil
	}
	dir, err := backend.StateDir(!f.OnlyShadow) // else it is made with the key, where a failure stops nothing
	f.Journal = "file:" + filepath.Join(dir, backend.DefaultJournalFile)
	return err
}

// guardFlags set up the guard of a command that serves.
type guardFlags struct {
	storeFlags
	cfg  idempotency.Config
	keep string

	shadows bool // some writes, or all
	labels  bool // some routes or tools have them
}

func (f *guardFlags) register(cmd *cobra.Command) {
	f.storeFlags.register(cmd)
	f.registerSeal(cmd)
	flags := cmd.Flags()
	flags.DurationVar(&f.cfg.Lease, "lease", settings.Lease, "how long an attempt may go unheard of before its outcome is unknown")
	flags.DurationVar(&f.cfg.Wait, "wait", settings.Wait, "how long a duplicate waits for the running attempt; 0 for not at all")
	flags.DurationVar(&f.cfg.Timeout, "timeout", settings.Timeout, "the longest an attempt may take")
	flags.DurationVar(&f.cfg.Settle, "settle", settings.Settle, "how long after the timeout a lost attempt might still take effect")
	flags.BoolVar(&f.AllowEviction, "allow-eviction", false, "start on a Redis that may evict records, which lets writes repeat")
	flags.StringVar(&f.keep, "journal-keep", "", "delete journal entries past this `AGE`, such as 400d (default: never)")
	fromEnvironment(flags, "journal-keep", "lease", "wait", "timeout", "settle", "allow-eviction")
}

// config checks the flags, and opens nothing: a mistaken one must not leave a new database behind.
func (f *guardFlags) config() (idempotency.Config, error) {
	cfg := f.cfg
	if cfg.Wait == 0 {
		cfg.Wait = -1
	}
	if f.keep != "" {
		var ok bool
		if f.JournalKeep, ok = parseAge(f.keep); !ok || f.JournalKeep < time.Second {
			return cfg, fmt.Errorf("--journal-keep %q: want an age such as 400d or 12h", f.keep)
		}
		if f.Journal == "off" {
			return cfg, errors.New("--journal-keep is set, but --journal is off")
		}
	}
	_, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), cfg)
	return cfg, err
}

// open opens the backend for serving, and a guard on it. observer may be nil.
func (f *guardFlags) open(cmd *cobra.Command, observer idempotency.Observer) (*backend.Backend, *idempotency.Guard, error) {
	cfg, err := f.config()
	if err != nil {
		return nil, nil, err
	}
	opts := f.Options
	opts.Access, opts.Logger = backend.Serve, newLogger(cmd)
	b, err := backend.Open(cmd.Context(), opts)
	if err != nil {
		return nil, nil, err
	}
	cfg.Journal, cfg.Keyring, cfg.Logger = b.Journal, b.Keyring, opts.Logger
	if f.shadows || f.labels && b.Journal != nil {
		cfg.Keyring = b.ShadowKeyring(cmd.Context())
	}
	if observer != nil {
		cfg.Observer = b.Watch(observer)
	}
	g, err := idempotency.New(b.Store, cfg)
	if err != nil {
		return nil, nil, errors.Join(err, b.Close())
	}
	return b, g, nil
}

// drainContext bounds a shutdown by the time that running attempts may need.
func drainContext(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), timeout+15*time.Second)
}
