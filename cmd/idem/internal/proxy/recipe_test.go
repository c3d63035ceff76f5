package proxy_test

import (
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheWebhookRecipeHandlesEachEventOnce(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/recipes.md")
	require.NoError(t, err)
	_, file, _ := strings.Cut(string(page), "```yaml\n")
	file, _, _ = strings.Cut(file, "```")

	var failing atomic.Bool
	r := newRig(t, file, func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Webhook-Signature") == "forged" {
			w.WriteHeader(http.StatusBadRequest)
		} else if failing.Swap(false) {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	for range 2 {
		assert.Equal(t, http.StatusOK, r.do("POST /webhooks", `{"type":"url_verification"}`).StatusCode)
	}
	require.Len(t, r.sent(""), 2, "each handshake is live")

	deliver := func(signature string) answer {
		return r.do("POST /webhooks", `{"type":"order.paid"}`, "Webhook-Id: 1", "Webhook-Signature: "+signature)
	}
	failing.Store(true)
	assert.Equal(t, http.StatusBadRequest, deliver("forged").StatusCode)
	assert.Equal(t, http.StatusInternalServerError, deliver("a").StatusCode)
	assert.Equal(t, http.StatusOK, deliver("b").StatusCode)
	assert.True(t, deliver("c").replayed)
	assert.Len(t, r.sent(""), 5)
}
