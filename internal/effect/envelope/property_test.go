package envelope_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/effect/envelope"
	"github.com/idempotency/idempotency/internal/jsontree"
)

func pick(r *rand.Rand, from ...string) string { return from[r.IntN(len(from))] }

// spell writes a name in one of the styles that APIs use.
func spell(r *rand.Rand, name string) string {
	parts := strings.Fields(name)
	if r.IntN(3) == 0 {
		for i, part := range parts {
			parts[i] = strings.ToUpper(part[:1]) + part[1:]
		}
	}
	name = strings.Join(parts, pick(r, "", "_", "-", "."))
	if r.IntN(4) == 0 {
		name = strings.ToUpper(name)
	}
	return name
}

// amid shuffles members among others that say nothing of paging.
func amid(r *rand.Rand, members ...string) string {
	noise := []string{`"object":"list"`, `"request_id":"next"`, `"livemode":false`, `"warnings":[]`, `"took":12`, `"url":"/v1?page=2"`}
	members = slices.Concat(members, slices.DeleteFunc(noise, func(string) bool { return r.IntN(2) == 0 }))
	r.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	return "{" + strings.Join(members, pick(r, ",", ",\n  ")) + "}"
}

func TestASignOfPagingCountsInAnySpellingOrderAndDepth(t *testing.T) {
	signs := [][3]string{ // a name, its value if a page follows, and if none does
		{"has more", "true", "false"}, {"has next page", `"true"`, `"false"`}, {"is last page", "false", "true"},
		{"next page token", `"a"`, `""`}, {"next", `{"href":"/2"}`, "null"}, {"cursor", `"a"`, "null"},
		{"continuation token", `"a"`, "null"}, {"total count", "2", "1"}, {"total pages", `"3"`, `"1"`}, {"is truncated", "true", "false"},
	}
	for seed := range uint64(400) {
		r := rand.New(rand.NewPCG(seed, 0))
		sign, whole := signs[r.IntN(len(signs))], r.IntN(2)
		member := fmt.Sprintf("%q:%s", spell(r, sign[0]), sign[1+whole])
		for range r.IntN(5) {
			member = fmt.Sprintf("%q:%s", pick(r, "meta", "paging", "response", "extra"), amid(r, member))
		}
		text := amid(r, rows, member)
		require.Equal(t, whole == 1, incomplete(t, text, nil) == "", "seed %d: answer %s", seed, text)

		require.True(t, isBare(t, amid(r, `"payments":[]`, member)), "seed %d: no rows beside %s", seed, member)
		require.False(t, isBare(t, text), "seed %d: %s", seed, text)
	}
}

func isBare(t *testing.T, text string) bool {
	t.Helper()
	doc, err := jsontree.Parse([]byte(text))
	require.NoError(t, err, text)
	return envelope.IsBare(doc)
}

func TestAnEnvelopeIsNoRecord(t *testing.T) {
	for _, text := range []string{
		`[]`, `null`, `{}`, `false`, `{"data":[],"next":"x"}`, `{"nextPageToken":"x"}`, `{"count":0,"page":1}`,
		`{"object":"list","data":[],"has_more":false,"url":"/v1/charges"}`, `{"status":"OK","payments":[]}`,
		`{"success":true,"data":null}`, `{"ok":false,"error":"not_found"}`, `{"QueryResponse":{},"time":"2026"}`,
		`{"data":{"payment":null},"errors":[{"message":"down"}]}`, `{"invoice":"A-7","results":[]}`, `{"status":"NOT_FOUND"}`,
	} {
		assert.True(t, isBare(t, text), text)
	}
	for _, text := range []string{
		`true`, `"paid"`, `[{"id":1}]`, `{"paid":true}`, `{"count":1}`, `{"success":true,"error":null}`, `{"status":"paid","refunds":[]}`,
		`{"id":"p","data":[]}`, `{"invoice":"A-7","refunds":{"data":[],"has_more":false}}`, `{"data":[{"id":1}],"next":"x"}`,
	} {
		assert.False(t, isBare(t, text), text)
	}
}
