package history

import "slices"

// recentRuns is how many runs are never forgotten, as entries that come late may still tell of them.
const recentRuns = 10_000

// forgetKnownRuns is for a reader that wants only the unknown outcomes. It drops the older runs
// that are none and cannot become one, which are nearly all.
func (l *Ledger) forgetKnownRuns() {
	old := max(len(l.runs)-recentRuns, 0)
	kept := slices.DeleteFunc(l.runs[:old], func(r *Run) bool {
		// A resumable call that an operator frees goes on, and may then block its key.
		mayGoOn := r.Resumes > 0 || r.resumable() && r.Effect != Done
		if !r.ended && !r.Inferred || r.Effect == Unknown || r.WasUnknown() || mayGoOn {
			return false
		}
		if l.latest[r.ID] == r {
			delete(l.latest, r.ID)
		}
		delete(l.lost, r.Attempt)
		return true
	})
	l.runs = slices.Concat(kept, l.runs[old:])
	clear(l.names) // a path with an id in it is a new name each time
}
