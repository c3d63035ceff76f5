package operator

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/internal/settings"
)

const (
	maxJournalsNamed = 3

	// instanceSample bounds the entries in which the servers' own are looked for, from the oldest note on.
	instanceSample = 100_000
)

// unseenJournals returns the other journals that the store's servers have used since 30 days before
// these attempts. known is false if there may be some of which the store has no note.
func (s *Sources) unseenJournals(ctx context.Context, attempts []history.Attempt) (unseen []backend.JournalUse, known bool, _ error) {
	shared := strings.HasPrefix(s.Options.Store, "redis") || strings.HasPrefix(s.Options.Store, "postgres")
	known = !shared || s.journalPlace.Host == ""
	if _, err := s.Store(ctx); err != nil {
		return nil, known, nil //nolint:nilerr // the journal alone gives an answer, and known says what it lacks
	}
	uses, err := backend.JournalsInUse(ctx, s.store)
	if err != nil {
		s.Warn("the store cannot be asked for other servers' journals: " + err.Error())
	}
	for _, use := range uses {
		if use.JournalPlace == s.journalPlace {
			known = true
		} else if len(attempts) == 0 || attempts[0].Time.Sub(use.Time) <= settings.UnknownTTL {
			unseen = append(unseen, use)
		}
	}
	if len(unseen) == 0 {
		return nil, known, nil
	}
	// One journal can have another path or host here than in its server's container.
	instances, err := s.instancesSince(ctx, unseen[0].Time.Add(-24*time.Hour))
	if err != nil {
		return nil, false, err
	}
	return slices.DeleteFunc(unseen, func(use backend.JournalUse) bool {
		// Containers can have one name for their hosts, and each the process id 1.
		ambiguous := slices.ContainsFunc(uses, func(u backend.JournalUse) bool { return u.Instance == use.Instance && u != use })
		return instances[use.Instance] && !ambiguous && use.Journal != "off"
	}), true, nil
}

func (s *Sources) instancesSince(ctx context.Context, since time.Time) (map[string]bool, error) {
	instances, read := map[string]bool{}, 0
	for e, err := range s.journal.Search(ctx, idempotency.Query{Since: since}) {
		if err != nil {
			return nil, err
		}
		if !instances[e.Instance] {
			instances[strings.Clone(e.Instance)] = true
		}
		if read++; read == instanceSample {
			break
		}
	}
	return instances, nil
}

func unseenCaveat(unseen []backend.JournalUse) string {
	names := ViewAll(unseen[:min(len(unseen), maxJournalsNamed)], backend.JournalUse.String)
	if slices.Sort(names); len(unseen) > len(names) {
		names = append(names, fmt.Sprintf("and %d more", len(unseen)-len(names)))
	}
	return "There are journals that this cannot see, of other servers on this store: " + strings.Join(names, "; ") +
		". Ask each, or give all servers one --journal."
}
