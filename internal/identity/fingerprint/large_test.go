package fingerprint_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLargeObjectsMatchTheReference(t *testing.T) {
	rng := rand.New(rand.NewPCG(13, 1))
	for round := range 3 {
		var members []string
		for _, i := range rng.Perm(15_000 + rng.IntN(5000)) {
			members = append(members, fmt.Sprintf(`"%c:\"{%d":%s`, "aA"[i%2], i/2, []string{"1.10", `{"b":0,"a":"}"}`, `"a longer text"`}[rng.IntN(3)]))
		}
		if round%3 == 2 {
			members = append(members, members[0])
		}
		doc := `{"outer":[{` + strings.Join(members, ",") + `}],"b":1}`
		require.Equal(t, referenceDigest(doc), digestOf(doc), "round %d", round)
	}
	// The most members that a document of its size can have open at once.
	var level strings.Builder
	for c := '#'; c < '\\'; c++ {
		fmt.Fprintf(&level, `"%c":0,`, c)
	}
	require.True(t, byMeaning(strings.Repeat("{"+level.String()+`"":`, 1000)+"0"+strings.Repeat("}", 1000)))
}
