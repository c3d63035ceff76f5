package storetest

import (
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
)

// populate makes n unfinished records, half of them lapsed.
func (c *checker) populate(n int) map[idempotency.ID]*model {
	models := map[idempotency.ID]*model{}
	for i := range n {
		m := c.arrange(state{[]phase{running, lapsed}[i%2], rival}, c.write(c.newID(), rival))
		models[m.ID] = m
	}
	return models
}

func paging(c *checker) {
	const rule = "the pages of ListUnfinished hold every unfinished record, and no other"
	models := map[idempotency.ID]*model{}
	list := func(limit int) {
		c.explain(rule, fmt.Sprintf("listing %d unfinished records with a limit of %d", len(models), limit))
		seen := map[idempotency.ID]bool{}
		c.walk(limit, func(r reply) {
			for _, got := range r.page {
				if models[got.ID] == nil {
					c.failf("ListUnfinished returned %v, which is done, expired or was never written", got.ID)
				}
				c.wantRecord(r, got, models[got.ID])
				seen[got.ID] = true
			}
		})
		if len(seen) != len(models) {
			c.failf("ListUnfinished returned %d of them", len(seen))
		}
	}
	list(10)

	models = c.populate(120)
	for range 20 {
		c.mustFinish(c.write(c.newID(), rival))
		c.mustClaim(expiring(c.write(c.newID(), rival), brief))
	}
	c.pass(brief)
	for _, limit := range []int{1, 7, len(models) - 1, len(models), 10_000} {
		list(limit)
	}
}

func pagingDuringWrites(c *checker) {
	c.explain("a record that stays unfinished for the whole listing appears at least once",
		"between pages, records that were listed are finished or released, and others are renewed or taken over")
	unseen := c.populate(120)
	writes := 0
	c.walk(5, func(r reply) {
		before := len(unseen)
		for _, got := range r.page {
			m := unseen[got.ID]
			delete(unseen, got.ID)
			switch {
			case m == nil:
			case len(unseen)%2 == 0:
				c.mustFinish(m.Write)
			default:
				c.wantErr(c.release(m.ID, m.Owner), nil)
			}
		}
		if len(unseen) == before {
			return
		}

		// Expiries move both ways, in case the listing is ordered by them.
		for id, m := range unseen {
			writes++
			w := c.write(id, m.Owner)
			w.TTL = w.TTL/2 + w.TTL*2*time.Duration(writes%2)
			if m.Lease == 0 {
				w.Owner = caller
				unseen[id] = c.mustTakeOver(m.Owner, w)
			} else {
				unseen[id] = c.mustRenew(m, w)
			}
			if writes%4 == 0 {
				break
			}
		}
	})
	if len(unseen) > 0 {
		c.failf("ListUnfinished left out %d records", len(unseen))
	}
}
