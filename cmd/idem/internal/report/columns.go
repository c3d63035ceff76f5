package report

// A Column is one of the [Counts], as the command and the console show and explain it.
type Column struct {
	Name    string `json:"name"`
	Member  string `json:"member"` // of Counts, in JSON
	Meaning string `json:"meaning"`
}

// Columns are in the order of [Counts.Cells].
var Columns = []Column{
	{"Writes", "writes", "All that shadow mode let pass."},
	{"Repeats", "repeats", "Have the key and parameters of an earlier write, or have no key and equal one of the last 10 minutes."},
	{"After lost", "repeats_after_lost_answer", "Those of the repeats that followed a lost answer or an unknown outcome."},
	{"Changed", "changed_retries", "Followed a lost answer, and only look new, because some fields or the key changed."},
	{"New key", "equal_under_new_key", "Equal a write of the last 24 hours under another key, and are no retry of a lost answer. Duplicates, unless they were meant."},
	{"Key reused", "keys_reused", "Have the key of an earlier write, and other parameters. A guard refuses them."},
	{"Refused", "refused", "Would have been turned away for another reason."},
}

// A Cell is the number in a column.
type Cell struct {
	Column
	N int
}

// Cells returns a row of the report's table.
func (c Counts) Cells() (cells []Cell) {
	for i, n := range []int{c.Writes, c.Repeats, c.RepeatsAfterLost, c.ChangedRetries, c.EqualUnderNewKey, c.KeysReused, c.Refused} {
		cells = append(cells, Cell{Columns[i], n})
	}
	return cells
}

// Notes say more about an operation's numbers. They quote callers' text.
func (op Operation) Notes() (notes []string) {
	if op.RepeatsWithoutKey > 0 {
		notes = append(notes, counted(op.RepeatsWithoutKey, "repeat", "repeats")+" had no key, which a guard stops only under an intent")
	}
	for _, change := range op.Changes {
		notes = append(notes, change.String())
	}
	if op.EqualUnderNewKey > 0 {
		notes = append(notes, counted(op.EqualUnderNewKey, "write", "writes")+" equalled an earlier one under a new key, which a guard stops only under an intent")
	}
	notes = append(notes, op.Causes...)
	if op.Rule.Advice == Undecided && op.RepeatsWithoutKey+op.ChangedRetries+op.EqualUnderNewKey > 0 {
		notes = append(notes, "the suggested config leaves its intent commented out, and says what to check")
	}
	if len(op.Rule.Labels) > 0 {
		notes = append(notes, "the suggested config makes "+listed(op.Rule.Labels)+" searchable")
	}
	return notes
}
