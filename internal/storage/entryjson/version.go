package entryjson

// LatestVersion is the highest version of an entry that this program reads.
const LatestVersion = 2

// CommitUnknown is the verdict of a transactional attempt whose commit got no answer.
const CommitUnknown = "commit_unknown"

// Interrupted is the verdict of a resumable attempt that stopped before its end.
const Interrupted = "interrupted"

// Shadowed is the verdict of a write that ran unguarded.
const Shadowed = "shadowed"

// RequestIsIntent is the Request of an entry whose key was derived.
const RequestIsIntent = "intent"

// FrontJournal is the Front of an operator's entry that corrects the journal, and has changed no record.
const FrontJournal = "journal"

// FrontStore is the Front of the record and the entry that tell of a store's loss, and of
// the entry of an operator who acknowledges it.
const FrontStore = "store"

// Version returns the lowest version whose readers judge an entry with this
// verdict rightly. Those of version 1 take a verdict that they do not know to mean
// "no effect". Other entries stay at 1, so that older programs can still read them.
func Version[Verdict ~string](v Verdict) int {
	if v == CommitUnknown || v == Interrupted || v == Shadowed {
		return 2
	}
	return 1
}
