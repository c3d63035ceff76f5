package proxy_test

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// More than may be saved at once, and more than may stay in memory.
func TestClientsThatDoNotReadHoldUpNoOtherLargeResponse(t *testing.T) {
	large := strings.Repeat("0123456789", 400_000)
	r := newRig(t, noRoutes, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, large) })
	var unread []*http.Response
	for i := range 24 {
		resp, err := caller.RoundTrip(r.request("POST /", "", "Idempotency-Key: k"+strconv.Itoa(i)))
		require.NoError(t, err)
		defer resp.Body.Close()
		unread = append(unread, resp)
	}
	retry := r.do("POST /", "", "Idempotency-Key: k23")
	require.True(t, retry.replayed && retry.body == large)
	for _, resp := range unread {
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		require.True(t, string(body) == large)
	}
}
