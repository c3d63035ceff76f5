package sqlstore

import (
	"encoding/json"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

func encodeEntry(e idempotency.Entry) ([]byte, error) {
	e.Time = e.Time.UTC()
	return json.Marshal(e)
}

// An entryRow is an entry as it may be stored. Rows from earlier releases spell three
// verdicts as another with a mark: commit_unknown and interrupted have a member of that
// name, and shadowed has its Shadow.
type entryRow struct {
	idempotency.Entry
	CommitUnknown bool `json:"commit_unknown"`
	Interrupted   bool `json:"interrupted"`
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
