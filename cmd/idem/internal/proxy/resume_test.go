package proxy_test

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const resumable = "scope: single\nroutes: [{match: /, intent: {}, resume: 1h, effect: {402: done, 400: none}}]"

// asTold answers with the status and the code in the header Answer, and else hangs up.
func asTold(w http.ResponseWriter, r *http.Request) {
	text, code, _ := strings.Cut(r.Header.Get("Answer"), " ")
	status, err := strconv.Atoi(text)
	if err != nil {
		hangUp(w, "")
		return
	}
	if code != "" {
		w.Header().Set("Idempotency-Error", code)
	}
	w.WriteHeader(status)
}

func TestAfterALostAttemptOnlyASuccessOrAListedStatusIsSaved(t *testing.T) {
	for _, lost := range []string{"hang up", "500", "504"} {
		for second, want := range map[string]string{
			"200": "200 ", "402": "402 ", "409": "409 ", "500": "500 ", "303": "303 ", "409 in_progress": "409 in_progress",
			"400": "503 interrupted", "422": "503 interrupted", "429": "503 interrupted", "307": "503 interrupted",
			"503 store_unavailable": "503 interrupted", "402 in_progress": "503 interrupted",
		} {
			t.Run(lost+" then "+second, func(t *testing.T) {
				r := newRig(t, resumable, asTold)
				if first := r.do("POST /pay", "{}", "Answer: "+lost, "Idempotency-Key: a"); lost == "hang up" {
					assert.Equal(t, "interrupted", first.code)
				}
				got := r.do("POST /pay", "{}", "Answer: "+second, "Idempotency-Key: b")
				assert.Equal(t, want, fmt.Sprint(got.StatusCode, " ", got.code))
				assert.Equal(t, second == "200" || second == "402", r.do("POST /pay", "{}", "Answer: 201").replayed)
				sent := r.sent("")
				require.Len(t, sent[0].Header.Get("Idempotency-Key"), 32)
				for _, req := range sent {
					assert.Equal(t, sent[0].Header["Idempotency-Key"], req.Header["Idempotency-Key"])
				}
			})
		}
	}
}

func TestACorrectionOfAFirstAttemptGoesUpstreamUnderANewKey(t *testing.T) {
	r := newRig(t, resumable, asTold)
	assert.Equal(t, 422, r.do("POST /pay", "{}", "Answer: 422").StatusCode)
	assert.Equal(t, 201, r.do("POST /pay", "{}", "Answer: 201").StatusCode)
	assert.NotEqual(t, r.sent("")[0].Header["Idempotency-Key"], r.sent("")[1].Header["Idempotency-Key"])
}

func TestAResumedWriteHasItsCallersKeyInOneSpelling(t *testing.T) {
	r := newRig(t, "routes: [{match: /, resume: 1h, header: Request-Id}]", asTold)
	r.do("POST /pay", "{}", `Request-Id: "k"`, "Authorization: a")
	r.do("POST /pay", "{}", "Request-Id: k", "Authorization: a", "Connection: Request-Id", "Answer: 201")
	require.Len(t, r.sent(""), 2)
	for _, req := range r.sent("") {
		assert.Equal(t, []string{"k"}, req.Header["Request-Id"])
	}
}
