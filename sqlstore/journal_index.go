package sqlstore

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// The table of fields has a row for each way to find an entry but by its id and its time.
// Its keys are a stored format. They are hashes, which fit an index whatever the text.

const fieldHashBytes = 16

// indexKeys returns the keys of an entry's rows.
func indexKeys(e idempotency.Entry) [][]byte {
	return keysOf(e.Front, e.Fields, intent.FieldForms(e.Fields, e.Lists), e.StepOf, e.KeyHash)
}

// queryKeys returns keys that each lead to all that q selects.
func queryKeys(q idempotency.Query) [][]byte {
	forms := make([]string, len(q.Like))
	for i, value := range q.Like {
		forms[i] = intent.SearchForm(value)
	}
	return keysOf(q.Front, q.Fields, forms, q.StepOf, q.KeyHash)
}

func keysOf(front string, fields map[string]string, forms []string, ids ...idempotency.ID) [][]byte {
	keys := make([][]byte, 0, len(fields)+len(forms))
	// No other front is indexed. Losses are few, and every answer to "was it done twice?" asks for them.
	if front == entryjson.FrontStore {
		keys = append(keys, hashField("front", front))
	}
	for name, value := range fields {
		keys = append(keys, hashField(name, value))
	}
	for _, form := range forms {
		keys = append(keys, hashField("", form))
	}
	for _, id := range ids {
		if !id.IsZero() {
			keys = append(keys, id[:])
		}
	}
	slices.SortFunc(keys, bytes.Compare)
	return slices.CompactFunc(keys, bytes.Equal)
}

func hashField(name, value string) []byte {
	// As in JSON, each byte that is not UTF-8 becomes U+FFFD.
	name, value = string([]rune(name)), string([]rune(value))
	sum := sha256.Sum256(append(binary.AppendUvarint(nil, uint64(len(name))), name+value...))
	return sum[:fieldHashBytes]
}
