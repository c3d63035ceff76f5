package backend

import (
	"encoding/base64"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKeysReadTheSameHoweverTheyAreSaved(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	pick := func(of ...string) string { return of[random.IntN(len(of))] }
	for range 500 {
		var want [][]byte
		var word string
		text := pick("", "# new, then old\r\n", "IDEM_SEAL_KEYS=", "export IDEM_SEAL_KEYS=")
		for range 1 + random.IntN(3) {
			key, quote := make([]byte, 32), pick("", `"`, "'")
			source.Read(key)
			word = pick(hex.EncodeToString(key), strings.ToUpper(hex.EncodeToString(key)),
				base64.StdEncoding.EncodeToString(key), base64.RawURLEncoding.EncodeToString(key))
			want, text = append(want, key), text+quote+word+quote+pick(",", ", ", "\n", "\r\n\r\n", "\r", "\t", " # March\n")
		}
		wide := strings.Join(strings.Split(text, ""), "\x00")
		keys, err := parseKeys(pick(text, "\ufeff"+text, "\xff\xfe"+wide+"\x00", "\xfe\xff\x00"+wide))
		require.NoError(t, err, text)
		require.Equal(t, want, keys)

		_, err = parseKeys(text + word[:40])
		require.ErrorContains(t, err, "is not valid")
		require.NotContains(t, err.Error(), word[:8])
	}
}
