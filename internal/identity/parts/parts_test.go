package parts

import (
	"bytes"
	"math/rand/v2"
	"mime/multipart"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"
)

func TestOnlyHeadersAreBounded(t *testing.T) {
	long := strings.Repeat("a line\r\n", maxHeaderBytes)
	for _, nl := range []string{"\r\n", "\n"} {
		for over, want := range []int{2, 0} {
			header := "X: " + strings.Repeat("x", maxHeaderBytes-len("X: ")-len(nl)+over) + nl
			body := long + "--B" + nl + nl + "--Bx" + nl + long + nl + "--B \t" + nl + header + nl + long + nl + "--B--"
			visited := 0
			err := Each([]byte(body), "B", unicode.IsSpace, func(*multipart.Part) error {
				visited++
				return nil
			})
			require.Equal(t, want, visited)
			if over > 0 {
				require.EqualError(t, err, "has a part whose header is larger than 16 KiB")
			} else {
				require.NoError(t, err)
			}
		}
	}
}

func TestNoLargeHeaderGetsPastTheCheck(t *testing.T) {
	rng := rand.New(rand.NewPCG(22, 5))
	half := strings.Repeat("x", maxHeaderBytes/2)
	lines := []string{"--B", "--B", "--B \t", "--B--", "--B: x", "", "", " ", "\r", "X: y", "X: " + half, "X: " + half, " " + half}
	found := 0
	for range 5000 {
		body := []byte("--B\r\n")[:5*rng.IntN(2)]
		for range 12 {
			body = append(append(body, lines[rng.IntN(len(lines))]...), "\r\n"[rng.IntN(4)/3:]...)
		}
		reader := multipart.NewReader(bytes.NewReader(body), "B")
		for part, err := reader.NextRawPart(); err == nil; part, err = reader.NextRawPart() {
			if len(strings.Join(part.Header["X"], "")) > maxHeaderBytes {
				found++
				require.Error(t, CheckHeaders(body, "B"))
			}
		}
	}
	require.Greater(t, found, 20)
}
