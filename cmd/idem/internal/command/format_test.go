package command

import (
	"encoding/hex"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// These vectors were worked out from docs/formats.md, by another program. Never edit them.

func TestKeysAreAsStored(t *testing.T) {
	spec := Spec{Name: "file-declaration", Fields: []string{"property=P1", "arrival=2026-09-08"}}
	for key, id := range map[string]string{"": "4efffae31393463ec9f802f48b77d364", "order-881": "ced1d02b2bbca4d83bae96c7249b4218"} {
		spec.Key = key
		call := spec.call()
		assert.Equal(t, "run", call.Front)
		assert.Equal(t, id, idempotency.RecordID(call.Scope, call.Key).String())
		assert.Equal(t, "be25fc2bc68a573f3f12e4515620a6296a2a86ae027ffce20dd80d057cb61f12", hex.EncodeToString(call.Endpoint[:]))
		assert.Equal(t, "de5f477e6680e60803b17b61515902e2a5d53e0fa5615c87a03e08acd530bed9", hex.EncodeToString(call.Params[:]))
	}
}

func TestResultsAreAsStored(t *testing.T) {
	for _, c := range []struct {
		result
		httpStatus int
		meta       string
	}{
		{result{stdout: []byte("filed"), stderr: []byte{}}, 200, "\x00\x00\x00"},
		{result{status: 200, stderr: []byte("no"), flags: flagStdoutLost}, 500, "\xc8\x01\x01\x02no"},
		{result{status: 3, stderr: []byte("!"), flags: flagStderrCut}, 500, "\x03\x02\x01!"},
	} {
		stored := idempotency.Result{Status: c.httpStatus, Body: c.stdout, Meta: []byte(c.meta)}
		assert.Equal(t, stored, c.encode())
		assert.Equal(t, c.result, decode(stored))
	}
}

func TestOnlyEqualFieldsShareAKey(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 6))
	text := func(letters string) (s string) {
		for range 1 + random.IntN(2) {
			s += string(letters[random.IntN(len(letters))])
		}
		return s
	}
	seen := map[string]map[string]string{}
	for range 5000 {
		spec, want := Spec{Name: "n"}, map[string]string{}
		count := 1 + random.IntN(3)
		for range count {
			name, value := text("ab"), text("ab=\x01\xff")
			spec.Fields, want[name] = append(spec.Fields, name+"="+value), value
		}
		if len(want) < count {
			require.ErrorContains(t, spec.Validate(), "twice")
			continue
		}
		require.NoError(t, spec.Validate())
		key := spec.call().Key
		if before, ok := seen[key]; ok {
			require.Equal(t, before, want)
		}
		seen[key] = want
		random.Shuffle(count, func(i, j int) { spec.Fields[i], spec.Fields[j] = spec.Fields[j], spec.Fields[i] })
		require.Equal(t, key, spec.call().Key)
	}
}
