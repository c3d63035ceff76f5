package notice

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func webhookAt(t *testing.T, path string, handler http.HandlerFunc) *Webhook {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	hook, err := NewWebhook(server.URL + path)
	require.NoError(t, err)
	return hook
}

func TestEachChatGetsItsOwnForm(t *testing.T) {
	const textRun = `{"fontType":"Monospace","text":"POST /pay","type":"TextRun"}`
	for path, want := range map[string]struct{ members, part, query string }{
		"/services/T1/B1/secret":                       {"text unfurl_links unfurl_media", "POST /pay", ""},
		"/api/v10/webhooks/1/secret?thread_id=2":       {"allowed_mentions content flags", `{"parse":[]}`, "thread_id=2&wait=true"},
		"/v1/spaces/A/messages?key=k&token=t%3D":       {"text", "POST /pay", "key=k&token=t%3D"},
		"/webhookb2/a@b/IncomingWebhook/c/d":           {"attachments type", textRun, ""},
		"/workflows/a/triggers/manual/paths/invoke?a=": {"attachments finding record text type", textRun, "a="},
		"/api/webhooks/idem":                           {"finding record text", "POST /pay", ""},
	} {
		hook := webhookAt(t, path, func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			var members map[string]json.RawMessage
			assert.NoError(t, json.Unmarshal(body, &members))
			if want.members == "finding record text" {
				delete(members, "count")
				delete(members, "notices")
			} else {
				assert.Less(t, len(body), 28_000, "the limit of Teams")
			}
			assert.Equal(t, want.members, strings.Join(slices.Sorted(maps.Keys(members)), " "))
			assert.Contains(t, string(body), want.part)
			assert.Equal(t, want.query, r.URL.RawQuery)
		})
		u := idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{Operation: "POST /pay"}}
		require.NoError(t, hook.Post(t.Context(), u))
		require.NoError(t, hook.PostBurst(t.Context(), many(u, 1000)))
	}
}

func TestTeamsCanRefuseWithA200(t *testing.T) {
	hook := webhookAt(t, "/webhookb2/a@b/IncomingWebhook/c/d", func(w http.ResponseWriter, _ *http.Request) {
		io.WriteString(w, "Microsoft Teams endpoint returned HTTP error 429 with ContextId 1")
	})
	assert.ErrorContains(t, hook.Post(t.Context(), idempotency.Unsettled{}), "Teams answered 429")
}

func TestNothingIsPostedUntilRetryAfter(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"600": 10 * time.Minute, "600.5": 10 * time.Minute, "1e99": time.Hour,
		time.Now().Add(20 * time.Minute).UTC().Format(http.TimeFormat): 20 * time.Minute,
	} {
		var posts atomic.Int32
		hook := webhookAt(t, "/", func(w http.ResponseWriter, _ *http.Request) {
			posts.Add(1)
			w.Header().Set("Retry-After", value)
			w.WriteHeader(http.StatusTooManyRequests)
		})
		for range 2 {
			var e *idempotency.Error
			require.ErrorAs(t, hook.Post(t.Context(), idempotency.Unsettled{}), &e)
			assert.InDelta(t, want, e.RetryAfter, float64(3*time.Minute))
		}
		assert.EqualValues(t, 1, posts.Load())
	}
	for _, value := range []string{"", "-1", "NaN", "soon", "Mon, 02 Jan 2006 15:04:05 GMT"} {
		assert.LessOrEqual(t, retryAfter(value), time.Duration(0), value)
	}
}

func TestAFailedNoticeIsAnErrorWithoutTheURL(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("/elsewhere", http.StatusFound))
	hook, err := NewWebhook(server.URL + "/hunter2")
	require.NoError(t, err)
	require.EqualError(t, hook.Post(t.Context(), idempotency.Unsettled{}), "the webhook answered 302")
	server.Close()
	err = hook.Post(t.Context(), idempotency.Unsettled{})
	require.Error(t, err)
	assert.NotRegexp(t, `hunter2|127\.0`, err.Error())
}
