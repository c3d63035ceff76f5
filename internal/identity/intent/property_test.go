package intent_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math/big"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

func TestPublishedVectors(t *testing.T) {
	data, err := os.ReadFile("../../../docs/intent-vectors.json")
	require.NoError(t, err)
	var vectors []struct {
		About, Name, Params, Input, Key, Refused string
		Fields, Ignore                           []string
	}
	require.NoError(t, json.Unmarshal(data, &vectors))
	require.NotEmpty(t, vectors)
	for _, v := range vectors {
		t.Run(v.About, func(t *testing.T) {
			spec := intent.Spec{Name: v.Name, Fields: v.Fields, Ignore: v.Ignore}
			require.NoError(t, spec.Validate(""))
			fromJSON, jsonErr := spec.JSON([]byte(v.Params), nil)
			fromRequest, requestErr := js(v.Params).derive(spec)
			assert.Equal(t, []string{v.Key, v.Key}, []string{fromJSON.Key, fromRequest.Key})
			if v.Refused == "" {
				assert.Equal(t, fmt.Sprintf("intent1_%x", sha256.Sum256([]byte(v.Input))), v.Key)
			} else {
				assert.ErrorContains(t, jsonErr, `"`+v.Refused+`"`)
				assert.ErrorContains(t, requestErr, `"`+v.Refused+`"`)
			}
		})
	}
}

// The vectors cover JSON. These are the parts of the stored format that only a request has.
func TestRequestKeysArePinned(t *testing.T) {
	var got []string
	for _, tt := range []struct {
		intent.Spec
		sample
	}{
		{byTask, sample{}.with("X-Task", "t")},
		{whole, js(`{"a":1}`).at("7")},
		{whole, form("a=1&note=2").ask("b=3")},
		{whole, parts("a", "1", "@f", "x", "note", "2")},
	} {
		id, err := tt.derive(tt.Spec)
		require.NoError(t, err)
		got = append(got, id.Key)
	}
	assert.Equal(t, []string{
		"intent1_3d0ffc6387bec7c74be566b9c636f0675465417ab4e9e7b827abef13037da1e7",
		"intent1_56429a5f094c2b7b2fe90a8235a18b6b9766efe5a9d8f514971b4553634c96b1",
		"intent1_1e5258a1ca936dbc8e1819fc91d6fbcb2cf657ce61b784f6091557841857ef91",
		"intent1_d435f3c8f58ebc407205604907cfd7a845f8a37d08aff152ae2a3af2f98b1605",
	}, got)
}

func TestNumbersShareAKeyExactlyWhenTheyAreEqual(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[rng.IntN(len(from))] }
	keys, numbers := map[string]string{}, map[string]string{}
	for range 5000 {
		number := pick("", "-") + pick("0", "1", "10", "12", "120", "100000000000000000001") +
			pick("", ".0", ".1", ".10", ".012", ".2") + pick("", "", "e0", "E+1", "e-1", "e02", "e-20")
		exact, ok := new(big.Rat).SetString(number)
		require.True(t, ok)
		id, err := invoice.JSON(fmt.Appendf(nil, pick(`{"invoice":%s}`, `{"invoice":"%s"}`), number), nil)
		require.NoError(t, err)
		if key, seen := keys[exact.String()]; seen {
			require.Equal(t, key, id.Key, number)
		}
		if other, seen := numbers[id.Key]; seen {
			require.Equal(t, other, exact.String(), number)
		}
		keys[exact.String()], numbers[id.Key] = id.Key, exact.String()
	}
}

func TestOnlyWhatIsNotIgnoredChangesTheOutcome(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	object := func(members ...string) string {
		if rng.IntN(2) == 0 {
			members = append(members, fmt.Sprintf(`"note":{"text":"%d"}`, rng.Int()))
		}
		rng.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
		return "{" + strings.Join(members, strings.Repeat(" ", rng.IntN(2))+",") + "}"
	}
	derive := func(fields []string, v [3]int) intent.Identity {
		rng.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
		params := object(
			fmt.Sprintf(`"invoice":%d.0`, v[0]),
			fmt.Sprintf(`"meta":{"at":%d,"to":"%d"}`, rng.Int(), v[1]),
			`"items":[`+object(fmt.Sprintf(`"amount":%d`, v[2]))+","+object()+"]",
		)
		id, err := named(fields...).JSON([]byte(params), nil)
		require.NoError(t, err)
		fromRequest, err := js(params).derive(named(fields...))
		require.NoError(t, err)
		require.Equal(t, id, fromRequest)
		return id
	}
	for range 500 {
		a, b := [3]int{rng.IntN(2), rng.IntN(2), rng.IntN(2)}, [3]int{rng.IntN(2), rng.IntN(2), rng.IntN(2)}
		wantNamed, wantWhole := run, run
		if a == b {
			wantNamed, wantWhole = replay, replay
		} else if [2]int(a[:]) == [2]int(b[:]) {
			wantNamed = mismatch
		}
		fields := []string{"invoice", "meta.to"}
		require.Equal(t, wantNamed, outcome(derive(fields, a), derive(fields, b)), "%v %v", a, b)
		require.Equal(t, wantWhole, outcome(derive(nil, a), derive(nil, b)), "%v %v", a, b)
	}
}

// Whatever request is accepted, a Go handler finds no other invoice in it than we did.
func FuzzHandlersReadTheSameInvoice(f *testing.F) {
	const multipartType = "multipart/form-data; boundary=b"
	f.Add("", formType, `{"invoice":"A","note":"x"}`)
	f.Add("", "application/json", `{"invoice":"A","Invoice":"B"}`)
	f.Add("invoice=A", formType, `invoice=A&note[0]=1`)
	f.Add("invoice=A", "text/plain", `{"invoice":"B"} x`)
	f.Add("", multipartType, "--b\r\nContent-Disposition: form-data; name=\"invoice\"\r\n\r\nA\r\n--b--\r\n")
	f.Fuzz(func(t *testing.T, query, contentType, body string) {
		s := sample{query: query, body: body}.with("Content-Type", contentType)
		for _, spec := range []intent.Spec{whole, {}} {
			first, _ := s.derive(spec)
			second, _ := s.derive(spec)
			require.Equal(t, replay, outcome(first, second))
		}
		id, err := s.derive(invoice)
		if err != nil {
			var unclear *intent.Error
			require.ErrorAs(t, err, &unclear)
			return
		}

		r, _ := s.consumed().request()
		read := r.Form["invoice"]
		var decoded struct{ Invoice *string }
		if json.NewDecoder(strings.NewReader(body)).Decode(&decoded) == nil && decoded.Invoice != nil {
			read = append(read, *decoded.Invoice)
		}
		for _, text := range read {
			same, err := sample{pathValue: text}.derive(invoice)
			require.NoError(t, err)
			require.Equal(t, same.Key, id.Key, "a handler reads %q", text)
		}
	})
}

func BenchmarkRequest(b *testing.B) {
	const item = `{"sku":"A-1","amount":500,"note":"Thanks!"}`
	for _, items := range []int{1, 1000, 100_000} {
		r, body := js(`{"invoice":"A-7","items":[` + strings.Repeat(item+",", items-1) + item + `]}`).request()
		for name, spec := range map[string]intent.Spec{"named": invoice, "whole": whole} {
			b.Run(fmt.Sprint(name, "/", items), func(b *testing.B) {
				b.SetBytes(int64(len(body)))
				b.ReportAllocs()
				for b.Loop() {
					if _, err := spec.Request(r, body, 16<<20); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
