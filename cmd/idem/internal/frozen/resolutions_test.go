package frozen_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// Until format 3 an operator's word was kept in rulings and marks beside the record.
// The data has what a store held after each of these stories, in the clear and sealed.
func TestWhatOperatorsDecidedInOlderFormatsStands(t *testing.T) {
	var records map[idempotency.ID]struct {
		Owner, Data []byte
		Done        bool
	}
	require.NoError(t, json.Unmarshal(read(t, golden, "resolutions-format2.json"), &records))
	keys, err := idempotency.NewKeyring(bytes.Repeat([]byte("golden key "), 3)[:32])
	require.NoError(t, err)

	for name, open := range everyStore() {
		t.Run(name, func(t *testing.T) {
			store := open(t)
			for id, r := range records {
				w := idempotency.Write{ID: id, Owner: idempotency.Owner(r.Owner), Data: r.Data, TTL: time.Hour}
				_, _, err := store.Claim(t.Context(), w)
				require.NoError(t, err)
				if r.Done {
					require.NoError(t, store.Finish(t.Context(), w))
				}
			}
			g, err := idempotency.New(store, idempotency.Config{Keyring: keys, Logger: quiet})
			require.NoError(t, err)
			handler := g.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ran") }))

			for _, prefix := range []string{"plain-", "sealed-"} {
				retry := func(story string) string {
					r, w := httptest.NewRequest("POST", "/pay", strings.NewReader("{}")), httptest.NewRecorder()
					r.Header = http.Header{"Idempotency-Key": {prefix + story}, "Authorization": {"Bearer a"}}
					handler.ServeHTTP(w, r)
					if code := w.Header().Get("Idempotency-Error"); code != "" {
						return code
					}
					return w.Body.String()
				}
				attempt := func(story string) (idempotency.ID, string) {
					info, err := g.Lookup(t.Context(), idempotency.RecordID("", prefix+story))
					require.NoError(t, err)
					return info.ID, info.Attempt
				}
				for story, want := range map[string]string{
					"failure": "timed out", "failure-happened": "paid", "failure-half-freed": "timed out",
					"lost": "outcome_unknown", "lost-happened": "paid", "lost-freed": "ran",
				} {
					assert.Equal(t, want, retry(story), prefix+story)
				}

				id, seen := attempt("failure-happened")
				_, err := g.ResolveDidNotHappen(t.Context(), id, seen, "a ruling is final")
				assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
				for _, story := range []string{"failure", "lost"} {
					id, seen = attempt(story)
					require.NoError(t, g.ResolveHappened(t.Context(), id, seen, &idempotency.Response{Body: []byte("found")}, "at the bank"))
					assert.Equal(t, "found", retry(story))
				}
				id, seen = attempt("failure-half-freed")
				_, err = g.ResolveDidNotHappen(t.Context(), id, seen, "once more")
				require.NoError(t, err)
				assert.Equal(t, "ran", retry("failure-half-freed"))
			}
		})
	}
}

// everyStore opens each of the four empty.
func everyStore() map[string]func(*testing.T) idempotency.Store {
	stores := map[string]func(*testing.T) idempotency.Store{
		"memory": func(*testing.T) idempotency.Store { return idempotency.NewMemoryStore(idempotency.MemoryConfig{}) },
	}
	for name, open := range media {
		stores[name] = func(t *testing.T) idempotency.Store {
			store, _, _ := open(t, "")
			return store
		}
	}
	return stores
}
