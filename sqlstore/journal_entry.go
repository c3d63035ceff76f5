package sqlstore

import (
	"cmp"
	"encoding/json"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// An entryRow is the stored form of an entry.
//
// A row has no version that would stop an older reader, and that reader would take
// the verdict commit_unknown for "no effect". So the verdict is stored as
// store_unavailable, which in a transactional entry it reads as a commit in doubt.
// Likewise interrupted is stored as unknown, and shadowed as ran, beside its Shadow.
type entryRow struct {
	idempotency.Entry
	CommitUnknown bool `json:"commit_unknown,omitzero"`
	Interrupted   bool `json:"interrupted,omitzero"`
}

func encodeEntry(e idempotency.Entry) ([]byte, error) {
	row := entryRow{Entry: e}
	row.Time = e.Time.UTC()
	switch e.Verdict {
	case entryjson.CommitUnknown:
		row.Verdict, row.CommitUnknown = "store_unavailable", true
	case idempotency.VerdictInterrupted:
		row.Verdict, row.Interrupted = idempotency.VerdictUnknown, true
	case idempotency.VerdictShadowed:
		row.Verdict, row.Shadow = idempotency.VerdictRan, cmp.Or(e.Shadow, new(idempotency.Shadow))
	default: // stored as it is
	}
	return json.Marshal(row)
}

func decodeEntry(text []byte) (idempotency.Entry, error) {
	e, err := decodeRow(text)
	if e.Shadow != nil {
		e.Verdict = idempotency.VerdictShadowed
	}
	return e, err
}

func decodeRow(text []byte) (idempotency.Entry, error) {
	if e, ok := entryjson.Decode[idempotency.ID, idempotency.Verdict, idempotency.Shadow](text, `{"time":"`); ok {
		return idempotency.Entry(e), nil
	}
	var row entryRow
	err := json.Unmarshal(text, &row)
	if row.CommitUnknown {
		row.Verdict = entryjson.CommitUnknown
	} else if row.Interrupted {
		row.Verdict = idempotency.VerdictInterrupted
	}
	return row.Entry, err
}
