// Package backend opens the store and the journal that idem's flags name. Its
// errors can quote a driver's, so they may hold a password.
package backend

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// DefaultJournalFile is the journal of a store that cannot hold one.
const DefaultJournalFile = "idem-journal.jsonl"

const openTimeout = 30 * time.Second

// Access says what a backend is opened for. Only Serve creates anything: to an
// operator, a mistyped path must not look like a store with nothing wrong in it.
type Access int

// The kinds of access.
const (
	Serve       Access = iota
	Resolve            // change records, and append to the journal
	Read               // read both
	ReadStore          // Journal is nil
	ReadJournal        // Store is nil, unless it holds the journal
)

// Options name a store and a journal.
type Options struct {
	Store, Journal string
	JournalKeep    time.Duration // how long entries are kept; zero means for good
	AllowEviction  bool
	SealKeysFile   string // else the keys are in [KeysVariable], if anywhere
	Seal           *bool  // nil means to seal if there are keys
	Access         Access
	OnlyShadow     bool // it serves, but guards nothing: no store is needed, and the journal may come late
	Logger         *slog.Logger
}

// A Backend is an open store and its journal.
type Backend struct {
	Store   idempotency.Store
	Journal idempotency.Journal  // nil if it is off
	Keyring *idempotency.Keyring // nil without keys

	// StoreName and JournalName say where they are, without any password.
	StoreName, JournalName string

	opts       Options
	sealingKey []byte // nil unless it seals
	closers    []func() error
	dirs       []string                          // those that hold our files
	refused    atomic.Pointer[idempotency.Entry] // of the last write that the journal turned away
}

// journalPlace returns where the journal is, also if that is by default.
func (o *Options) journalPlace() string {
	switch {
	case o.Journal != "":
		return o.Journal
	case HoldsJournal(o.Store):
		return o.Store
	}
	return "file:" + DefaultJournalFile
}

// Open opens what opts name and, unless [Options.OnlyShadow] is set, checks that it answers.
func Open(ctx context.Context, opts Options) (*Backend, error) {
	if opts.OnlyShadow {
		return openForShadow(ctx, opts)
	}
	return openNow(ctx, opts)
}

func openNow(ctx context.Context, opts Options) (*Backend, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	if opts.Store == MCPStore {
		dir, err := StateDir(opts.Access == Serve)
		if err != nil {
			return nil, outage{err}
		}
		opts.Store = "sqlite:" + filepath.Join(dir, mcpStoreFile)
	}
	b := &Backend{opts: opts, StoreName: Redact(opts.Store), JournalName: "off"}
	if opts.Access != ReadJournal {
		if err := b.loadKeyring(); err != nil {
			return nil, err
		}
	}
	err := b.open(ctx)
	if err == nil && opts.JournalKeep > 0 {
		err = b.keepJournal(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	if opts.Access != ReadJournal && opts.Access != Resolve && !opts.OnlyShadow {
		b.noteSealing(ctx)
	}
	if opts.Access == Serve && !opts.OnlyShadow && !isMemory(opts.Store) && !opts.journalIsInStore() {
		b.announceJournal(ctx)
	}
	return b, nil
}

func (b *Backend) open(ctx context.Context) error {
	journal := b.opts.journalPlace()
	shared := isSQL(journal) && journal == b.opts.Store
	if journal != "off" && !strings.HasPrefix(journal, "file:") && !isSQL(journal) {
		return fmt.Errorf("--journal %s: want file:PATH, sqlite:PATH, postgres://… or off", Redact(journal))
	}

	if b.opts.Access != ReadJournal || shared {
		if err := b.openStore(ctx); err != nil {
			return fmt.Errorf("store %s: %w", b.StoreName, err)
		}
	}
	switch {
	case journal == "off" && b.opts.Access == ReadJournal:
		return errors.New("this command reads the journal, but --journal is off")
	case journal == "off" || b.opts.Access == ReadStore:
		b.Journal = nil
	case shared:
		b.JournalName = b.StoreName
	default:
		b.JournalName = Redact(journal)
		if err := b.openJournal(ctx, journal); err != nil {
			return fmt.Errorf("journal %s: %w", b.JournalName, err)
		}
	}
	return nil
}

func (b *Backend) openStore(ctx context.Context) (err error) {
	switch spec := b.opts.Store; {
	case isMemory(spec) && b.opts.Access != Serve:
		return errors.New("only the process that serves can see it")
	case isMemory(spec):
		b.StoreName = "memory"
		b.Store, err = openMemory(spec)
	case b.opts.OnlyShadow && spec != b.opts.journalPlace() && (isSQL(spec) || strings.HasPrefix(spec, "redis")): // it is never used
	case isSQL(spec):
		b.Store, b.Journal, err = b.openSQL(ctx, spec)
	case strings.HasPrefix(spec, "redis"):
		b.Store, err = b.openRedis(ctx, spec)
	default:
		err = errors.New("want sqlite:PATH, postgres://…, redis://…, redis+cluster://…, redis+sentinel://… or memory")
	}
	return err
}

func (b *Backend) openJournal(ctx context.Context, spec string) (err error) {
	path, isFile := strings.CutPrefix(spec, "file:")
	if !isFile {
		_, b.Journal, err = b.openSQL(ctx, spec)
		return err
	}
	if b.opts.Access == Resolve {
		if err := mustExist(path, "--journal"); err != nil {
			return err
		}
	}
	file, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{
		ReadOnly: b.opts.Access > Resolve, Logger: b.opts.Logger,
	})
	if err != nil {
		return outage{err}
	}
	b.dirs = append(b.dirs, filepath.Dir(path))
	b.Journal, b.closers = file, append(b.closers, file.Close)
	return nil
}

// SplitsJournal reports whether other machines can share the store, but not the journal.
func (b *Backend) SplitsJournal() bool {
	local := func(name string) bool {
		return name == "memory" || strings.HasPrefix(name, "file:") || strings.HasPrefix(name, "sqlite:")
	}
	return !local(b.StoreName) && local(b.JournalName)
}

// Close closes all that Open opened.
func (b *Backend) Close() (err error) {
	for _, c := range slices.Backward(b.closers) {
		err = errors.Join(err, c())
	}
	b.closers = nil
	return err
}
