// Package operator answers an operator's questions and carries out their decisions,
// for both the command line and the console. The JSON names of its types are a released format.
package operator

import (
	"context"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// Sources opens the store and the journal apart, each when it is first needed, so that
// a question can be answered from the one that is there. It serves one goroutine.
type Sources struct {
	Options backend.Options // less Access
	Warn    func(string)    // is told what an answer lacks

	backends []*backend.Backend
	guard    *idempotency.Guard
	store    idempotency.Store
	storeErr error
	warned   bool // of storeErr

	journal      idempotency.Journal
	journalPlace backend.JournalPlace

	losses     history.Losses
	lossesRead bool
}

// Close closes what was opened.
func (s *Sources) Close() {
	for _, b := range s.backends {
		_ = b.Close() // nothing was written
	}
}

func (s *Sources) open(ctx context.Context, access backend.Access) (*backend.Backend, error) {
	opts := s.Options
	opts.Access = access
	return backend.Open(ctx, opts)
}

// HasJournal reports whether a journal is meant to be there.
func (s *Sources) HasJournal() bool { return s.Options.Journal != "off" }

// Journal returns the journal, for reading.
func (s *Sources) Journal(ctx context.Context) (idempotency.Journal, error) {
	if s.journal == nil {
		b, err := s.open(ctx, backend.ReadJournal)
		if err != nil {
			return nil, err
		}
		s.backends, s.journal, s.journalPlace = append(s.backends, b), b.Journal, b.JournalPlace()
	}
	return s.journal, nil
}

// Store returns a guard on the store, for reading.
func (s *Sources) Store(ctx context.Context) (*idempotency.Guard, error) {
	if s.guard == nil && s.storeErr == nil {
		var b *backend.Backend
		if b, s.storeErr = s.open(ctx, backend.ReadStore); s.storeErr == nil {
			s.backends, s.store = append(s.backends, b), b.Store
			s.guard, s.storeErr = idempotency.New(b.Store, idempotency.Config{Keyring: b.Keyring, Logger: s.Options.Logger})
		}
	}
	return s.guard, s.storeErr
}

// Lookup is a [history.Lookup] that warns once if there is no store.
func (s *Sources) Lookup(ctx context.Context, id idempotency.ID) (idempotency.RecordInfo, error) {
	g, err := s.Store(ctx)
	if err == nil {
		return g.Lookup(ctx, id)
	}
	if !s.warned {
		s.warned = true
		s.Warn("going by the journal alone: " + err.Error())
	}
	return idempotency.RecordInfo{}, history.ErrNoStore
}
