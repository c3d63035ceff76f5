package backend

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// Servers that share a store need not share a journal. Each says in the store where its journal
// is, so that a reader of one journal knows of the others.

const (
	journalsTTL = 400 * 24 * time.Hour
	maxJournals = 200

	// A server looks for its note this often, as the store may have lost it, and renews it daily.
	journalCheck, journalRenewal = time.Minute, 24 * time.Hour

	noteTimeout, noteTries = 2 * time.Second, 20
)

// No caller's scope has a carriage return.
var journalsID = idempotency.RecordID("\rjournals", "all")

// A JournalPlace says where a journal is. Its JSON is a stored format.
type JournalPlace struct {
	Journal string `json:"journal"`        // as --journal, with a whole path and no password
	Host    string `json:"host,omitempty"` // of a file
}

func (p JournalPlace) String() string {
	switch {
	case p.Journal == "off":
		return "none, on " + p.Host
	case p.Host != "":
		return p.Journal + " on " + p.Host
	}
	return p.Journal
}

// A JournalUse is a note that a server with this store had its journal at some place.
type JournalUse struct {
	JournalPlace
	Instance string    `json:"instance"` // of the last such server
	Time     time.Time `json:"time"`     // up to a day before it was last used
}

// JournalPlace returns where the backend's journal is.
func (b *Backend) JournalPlace() JournalPlace {
	p := JournalPlace{Journal: b.JournalName}
	kind, path, _ := strings.Cut(p.Journal, ":")
	if kind != "file" && kind != "sqlite" && kind != "off" {
		return p
	}
	p.Host, _ = os.Hostname() // without it, the path alone is compared
	if abs, err := filepath.Abs(strings.TrimPrefix(path, "//")); kind != "off" && err == nil {
		p.Journal = kind + ":" + abs
	}
	return p
}

// JournalsInUse returns the notes of a store's servers, less those whose journal is in the store.
func JournalsInUse(ctx context.Context, store idempotency.Store) ([]JournalUse, error) {
	uses, _, err := readJournalUses(ctx, store)
	return uses, err
}

func readJournalUses(ctx context.Context, store idempotency.Store) (uses []JournalUse, held idempotency.Record, err error) {
	held, err = store.Get(ctx, journalsID)
	if errors.Is(err, idempotency.ErrNotFound) {
		return nil, idempotency.Record{}, nil
	} else if err == nil {
		err = json.Unmarshal(held.Data, &uses)
	}
	return uses, held, err
}

// announceJournal keeps this server's note in the store until the backend is closed.
func (b *Backend) announceJournal(ctx context.Context) {
	host, _ := os.Hostname() // as the guard names its instance
	own := JournalUse{JournalPlace: b.JournalPlace(), Instance: host + ":" + strconv.Itoa(os.Getpid())}
	if err := noteJournal(ctx, b.Store, own, 0); err != nil {
		b.opts.Logger.LogAttrs(ctx, slog.LevelWarn, "the store could not be told where this server's journal is, which is tried again", slog.Any("error", err))
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	b.closers = append(b.closers, func() error { cancel(); <-done; return nil })
	go func() {
		defer close(done)
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(journalCheck):
				_ = noteJournal(ctx, b.Store, own, journalRenewal) // a store that fails is reported where it is used
			}
		}
	}()
}

// noteJournal writes a note, unless there is one of its place that is younger than fresh.
func noteJournal(ctx context.Context, store idempotency.Store, own JournalUse, fresh time.Duration) (err error) {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	for range noteTries {
		if err = tryNoteJournal(ctx, store, own, fresh); !errors.Is(err, idempotency.ErrNotOwner) {
			break
		}
	}
	return err
}

func tryNoteJournal(ctx context.Context, store idempotency.Store, own JournalUse, fresh time.Duration) error {
	uses, held, err := readJournalUses(ctx, store)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(uses, func(u JournalUse) bool { return u.JournalPlace == own.JournalPlace }); i >= 0 {
		if time.Since(uses[i].Time) < fresh {
			return nil
		}
		uses = slices.Delete(uses, i, i+1)
	}
	own.Time = time.Now().UTC().Truncate(time.Second)
	uses = append(uses[max(len(uses)+1-maxJournals, 0):], own)
	w := idempotency.Write{ID: journalsID, TTL: journalsTTL}
	rand.Read(w.Owner[:])
	if w.Data, err = json.Marshal(uses); err != nil {
		return err
	}
	if held.Done {
		return store.Replace(ctx, held, w, true)
	}
	return store.Finish(ctx, w)
}
