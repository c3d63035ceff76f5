package console

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type homePage struct {
	Losses     []operator.Record
	Decisions  paged[operator.Record]
	Others     int  // records that are not done, and need nobody
	Listed     bool // the store answered
	Unreadable int  // of the decisions
	Empty      bool // nothing was ever recorded
	Activity   *scanned[activity]
}

func (c *Console) home(v *visit) error {
	ctx := v.Context()
	if v.wantsJSON() {
		list, err := v.src.List(ctx)
		return sendJSON(v, list, err)
	}
	records, err := v.src.Records(ctx)
	if err != nil {
		v.src.Warn(err.Error())
	}
	page := homePage{Listed: err == nil}
	for _, r := range records {
		if r.Loss != nil && len(page.Losses) < pageSize {
			page.Losses = append(page.Losses, r)
		}
	}
	records = slices.DeleteFunc(records, func(r operator.Record) bool { return r.Loss != nil })
	page.Others = len(records)
	records = slices.DeleteFunc(records, func(r operator.Record) bool { return !r.NeedsSomeone() })
	page.Decisions, page.Others = paginate(v, "page", records), page.Others-len(records)
	for _, r := range records {
		if r.State == idempotency.StateUnreadable {
			page.Unreadable++
		}
	}
	c.described.fill(ctx, v.src, page.Decisions.Items)

	if v.src.HasJournal() {
		if activity := c.activity.get(c, countActivity); activity.err != nil {
			v.src.Warn("there is no chart: " + activity.err.Error())
		} else {
			page.Activity = &activity
			page.Empty = page.Listed && len(records)+page.Others+len(page.Losses) == 0 && journalIsEmpty(ctx, v.src)
		}
	}
	v.Title, v.Section = "Decisions", "home"
	v.offerJSON()
	return render(v, http.StatusOK, "home", page, "numbers")
}

func journalIsEmpty(ctx context.Context, src *operator.Sources) bool {
	journal, err := src.Journal(ctx)
	if err != nil {
		return false
	}
	begins, err := history.Begins(ctx, journal)
	return err == nil && begins.IsZero()
}

const maxDescriptions = 1000

// descriptions remembers the fields of listed attempts. They never change, and a
// journal in a file must be read through to find them.
type descriptions struct {
	mu    sync.Mutex
	known map[listedAttempt]operator.Record
}

type listedAttempt struct {
	id      idempotency.ID
	attempt string
}

func (d *descriptions) fill(ctx context.Context, src *operator.Sources, records []operator.Record) {
	var missing []operator.Record
	var places []int
	d.mu.Lock()
	for i, r := range records {
		if known, ok := d.known[listedAttempt{r.ID, r.Attempt}]; ok {
			records[i].Operation, records[i].Fields = known.Operation, known.Fields
		} else {
			missing, places = append(missing, r), append(places, i)
		}
	}
	d.mu.Unlock()

	complete := src.AddFields(ctx, missing)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.known == nil || len(d.known) > maxDescriptions {
		d.known = map[listedAttempt]operator.Record{}
	}
	for i, r := range missing {
		// An unreadable record names no attempt.
		if records[places[i]] = r; complete && r.Attempt != "" {
			d.known[listedAttempt{r.ID, r.Attempt}] = r
		}
	}
}
