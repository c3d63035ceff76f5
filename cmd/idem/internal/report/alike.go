package report

import (
	"cmp"
	"iter"
	"slices"
)

// alike yields the writes that share a key, in their order, for each key that several have.
// A key of zero leaves a write out. It sorts, as a map of every write would take four times
// the memory. The slice that it yields is reused.
func alike(writes []*write, key func(*write) uint64) iter.Seq[[]*write] {
	type keyed struct {
		key   uint64
		index int
	}
	return func(yield func([]*write) bool) {
		all := make([]keyed, 0, len(writes))
		for i, w := range writes {
			if k := key(w); k != 0 {
				all = append(all, keyed{k, i})
			}
		}
		slices.SortFunc(all, func(a, b keyed) int {
			if a.key != b.key {
				return cmp.Compare(a.key, b.key)
			}
			return a.index - b.index
		})
		var same []*write
		for i, k := range all {
			if same = append(same, writes[k.index]); i+1 < len(all) && all[i+1].key == k.key {
				continue
			}
			if len(same) > 1 && !yield(same) {
				return
			}
			same = same[:0]
		}
	}
}
