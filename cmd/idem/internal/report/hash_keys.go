package report

import (
	"fmt"
	"slices"
	"time"
)

const shareAKey = "give every instance the same sealing key (see docs/shadow.md)"

func countHashKeys(writes []*write) int {
	keys := map[uint32]bool{}
	for _, w := range writes {
		keys[w.hashKey] = true
	}
	return len(keys)
}

// Caveat says how the counts are off if the hashes have several keys. Otherwise it is empty.
func (r Report) Caveat() string {
	if r.HashKeys < 2 {
		return ""
	}
	return fmt.Sprintf("the hashes were made with %d keys, and across them only a caller's own key can be compared: "+
		"other repeats are missed, and a reused key counts as a repeat; %s", r.HashKeys, shareAKey)
}

// towardsOneHashKey says how to get writes that can all be compared. If the key has changed,
// as at a restart, the later ones will do. If instances use several at once, few are left.
func towardsOneHashKey(writes []*write) string {
	var since time.Time
	for _, w := range writes {
		if end := time.UnixMicro(w.end); w.hashKey != writes[len(writes)-1].hashKey && end.After(since) {
			since = end
		}
	}
	since = since.Truncate(time.Second).Add(time.Second)
	first := slices.IndexFunc(writes, func(w *write) bool { return w.start >= since.UnixMicro() })
	if first < 0 {
		return "Record again, and " + shareAKey
	}
	return fmt.Sprintf("Use --since %s for the last %s, or %s",
		since.UTC().Format(time.RFC3339), counted(len(writes)-first, "write", "writes"), shareAKey)
}
