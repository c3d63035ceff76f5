package console

import (
	"context"
	"net/http"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type homePage struct {
	Losses     []operator.Record
	Decisions  paged[operator.Record]
	Retries    paged[operator.Record] // interrupted calls that need no decision
	Filter     filterForm
	Others     int  // records that are not done, and need nobody
	Listed     bool // the store answered
	Unreadable int  // of the decisions
	Empty      bool // nothing was ever recorded
	Activity   *scanned[activity]
}

func (c *Console) home(v *visit) error {
	ctx := v.Context()
	filter, shown, err := readFilter(v)
	switch {
	case err != nil:
		return err
	case v.wantsJSON():
		list, err := v.src.List(ctx, filter)
		return sendJSON(v, list, err)
	case shown.State != "":
		return c.failures(v)
	}
	records, err := v.src.Records(ctx, filter)
	if err != nil {
		v.src.Warn(err.Error())
	}
	page := homePage{Listed: err == nil, Filter: shown}
	var decisions, retries []operator.Record
	for _, r := range records {
		switch {
		case r.Loss != nil:
			page.Losses = append(page.Losses, r)
		case r.ToSettle() != nil:
			decisions = append(decisions, r)
		case r.State == idempotency.StateInterrupted:
			retries = append(retries, r)
		default:
			page.Others++
		}
		if r.State == idempotency.StateUnreadable {
			page.Unreadable++
		}
	}
	page.Losses = page.Losses[:min(len(page.Losses), pageSize)]
	page.Decisions, page.Retries = paginate(v, "page", decisions), paginate(v, "retries", retries)
	c.described.fill(ctx, v.src, page.Decisions.Items)
	c.described.fill(ctx, v.src, page.Retries.Items)

	if v.src.HasJournal() {
		if activity := c.activity.get(c, countActivity); activity.err != nil {
			v.src.Warn("there is no chart: " + activity.err.Error())
		} else {
			page.Activity = &activity
			page.Empty = page.Listed && !shown.Narrows() && len(records) == 0 && journalIsEmpty(ctx, v.src)
		}
	}
	v.Title, v.Section = "Decisions", "home"
	v.offerJSON()
	return render(v, http.StatusOK, "home", page, "numbers", "list")
}

type failuresPage struct {
	Records paged[operator.Record]
	Filter  filterForm
}

func (c *Console) failures(v *visit) error {
	filter, shown, err := readFilter(v)
	if err != nil {
		return err
	}
	filter.States, shown.State = []idempotency.State{operator.StateFailed}, string(operator.StateFailed)
	if v.wantsJSON() {
		list, err := v.src.List(v.Context(), filter)
		return sendJSON(v, list, err)
	}
	records, err := v.src.Records(v.Context(), filter)
	if err != nil {
		return err
	}
	page := failuresPage{paginate(v, "page", records), shown}
	c.described.fill(v.Context(), v.src, page.Records.Items)
	v.Title, v.Section = "Saved failures", "failures"
	v.offerJSON()
	return render(v, http.StatusOK, "failures", page, "list")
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
