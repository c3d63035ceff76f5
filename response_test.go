package idempotency_test

import (
	"bufio"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestReplayHasTheHandlersHeadersAndTrailersOnly(t *testing.T) {
	for _, proto := range []string{"HTTP/1.1", "HTTP/2"} {
		t.Run(proto, func(t *testing.T) {
			h, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
				h := w.Header()
				h.Set("Link", "</a.css>")
				w.WriteHeader(http.StatusEarlyHints)
				h.Set("Location", "/charges/1")
				h.Add("Vary", "Accept")
				h.Set("Cache-Control", "no-store")
				h.Set("Set-Cookie", "session=secret")
				h.Set("Trailer", "Checksum")
				w.WriteHeader(http.StatusCreated)
				h.Set("Too-Late", "1")
				io.WriteString(w, "<html>")
				h.Set("Checksum", "abc")
				h.Set(http.TrailerPrefix+"Undeclared", "def")
			})
			var requests atomic.Int64
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Request-Id", fmt.Sprint(requests.Add(1)))
				w.Header().Set("Access-Control-Allow-Origin", r.Header.Get("Origin"))
				w.Header().Set("Vary", "Origin")
				w.Header().Set("Cache-Control", "public")
				h.ServeHTTP(w, r)
			}))
			server.EnableHTTP2 = proto == "HTTP/2"
			server.StartTLS()
			defer server.Close()
			s := site{server, t}

			first := s.send(post("/", "k", "", "Origin", "https://a.example"))
			retry := s.send(post("/", "k", "", "Origin", "https://b.example"))
			replays(t, first, retry)
			for _, a := range []answer{first, retry} {
				assert.Equal(t, 201, a.status)
				assert.Equal(t, "/charges/1", a.header.Get("Location"))
				assert.Equal(t, []string{"Origin", "Accept"}, a.header["Vary"])
				assert.Equal(t, []string{"no-store"}, a.header["Cache-Control"])
				assert.Equal(t, "text/html; charset=utf-8", a.header.Get("Content-Type"))
				assert.Empty(t, a.header["Too-Late"])
				assert.Equal(t, http.Header{"Checksum": {"abc"}, "Undeclared": {"def"}}, a.trailer)
			}
			assert.NotEmpty(t, first.header["Set-Cookie"])
			assert.Empty(t, retry.header["Set-Cookie"])
			assert.Equal(t, "2", retry.header.Get("Request-Id"))
			assert.Equal(t, "https://b.example", retry.header.Get("Access-Control-Allow-Origin"))
		})
	}
}

type gzipWriter struct {
	http.ResponseWriter
	z *gzip.Writer
}

func (g gzipWriter) WriteHeader(status int) {
	g.Header().Set("Content-Encoding", "gzip")
	g.ResponseWriter.WriteHeader(status)
}

func (g gzipWriter) Write(p []byte) (int, error) { return g.z.Write(p) }

// compressing sets its header before the handler runs if early, else with the status.
func compressing(early bool, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.Header.Get("Accept-Encoding"), "gzip") {
			next.ServeHTTP(w, r)
			return
		}
		if early {
			w.Header().Set("Content-Encoding", "gzip")
		}
		z := gzip.NewWriter(w)
		defer z.Close()
		next.ServeHTTP(gzipWriter{w, z}, r)
	})
}

func TestReplayIsReadableWhateverTheFirstCallerAccepted(t *testing.T) {
	type middleware = func(http.Handler) http.Handler
	for name, stack := range map[string]func(middleware, http.Handler) http.Handler{
		"gzip outside, early": func(guard middleware, h http.Handler) http.Handler { return compressing(true, guard(h)) },
		"gzip outside, late":  func(guard middleware, h http.Handler) http.Handler { return compressing(false, guard(h)) },
		"gzip inside":         func(guard middleware, h http.Handler) http.Handler { return guard(compressing(false, h)) },
	} {
		for _, order := range [][]string{{"gzip", "", "gzip", "identity, gzip;q=0"}, {"", "gzip"}} {
			t.Run(fmt.Sprint(name, order), func(t *testing.T) {
				s := newSite(t, stack(newGuard(t, memory(), idempotency.Config{}).Middleware(idempotency.Route{}), &backend{}))
				for _, accept := range order {
					a := s.send(post("/", "k", "", "Accept-Encoding", accept))
					if a.header.Get("Content-Encoding") == "gzip" {
						require.Equal(t, "gzip", accept)
						z, err := gzip.NewReader(strings.NewReader(a.body))
						require.NoError(t, err)
						plain, _ := io.ReadAll(z)
						a.body = string(plain)
					}
					assert.Equal(t, "run 1", a.body)
				}
			})
		}
	}
}

func TestHandlerIsOfferedOnlyCodingsThatAReplayCanUndo(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
		io.WriteString(w, r.Header.Get("Accept-Encoding"))
	})
	for sent, seen := range map[string]string{"br, gzip, zstd": "gzip", "br": "identity", "*": "gzip", "gzip;q=0.5": "gzip;q=0.5"} {
		r := post("/", `"`+sent+`"`, "", "Accept-Encoding", sent)
		assert.Equal(t, seen, serve(h, r).body)
		assert.Equal(t, sent, r.Header.Get("Accept-Encoding"))
	}
}

func TestResponsePastTheLimit(t *testing.T) {
	const limit = 4 << 20
	for _, size := range []int{limit, limit + 1, 3 * limit} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			body := strings.Repeat("0123456789", size/10+1)[:size]
			h, b := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(http.StatusAccepted)
				io.Copy(w, io.LimitReader(strings.NewReader(body), int64(size)))
			})
			s := newSite(t, h)
			assert.True(t, s.send(pay()).body == body, "the first caller must get all of it")
			if retry := s.send(pay()); size <= limit {
				assert.True(t, retry.replayed() && retry.body == body)
			} else {
				assert.Contains(t, refused(t, retry, 500, "response_not_kept").Detail, "202")
			}
			assert.Equal(t, 1, b.count())
		})
	}
}

func TestEventsArriveLiveAndAreReplayed(t *testing.T) {
	received := make(chan struct{})
	h, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		io.WriteString(w, "data: 1\n\n")
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-received
		io.WriteString(w, "data: 2\n\n")
	})
	s := newSite(t, h)
	resp, err := s.open(pay())
	require.NoError(t, err)
	defer resp.Body.Close()
	line, err := bufio.NewReader(resp.Body).ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, "data: 1\n", line)
	close(received)

	retry := s.send(pay())
	assert.True(t, retry.replayed())
	assert.Equal(t, "data: 1\n\ndata: 2\n\n", retry.body)
	assert.Equal(t, "text/event-stream", retry.header.Get("Content-Type"))
}

func TestClientThatGivesUpDoesNotStopTheHandler(t *testing.T) {
	client, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	gone := make(chan (<-chan struct{}), 2)
	h, b := guardedBackend(t, idempotency.Route{Wait: 10 * lease}, func(w http.ResponseWriter, r *http.Request) {
		giveUp()
		<-<-gone // until the server has noticed
		assert.NoError(t, r.Context().Err())
		for range 100 {
			_, err := io.WriteString(w, strings.Repeat("x", 10_000))
			assert.NoError(t, err)
			assert.NoError(t, http.NewResponseController(w).Flush())
		}
	})
	s := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		gone <- r.Context().Done()
		h.ServeHTTP(w, r)
	}))
	_, err := s.open(pay().WithContext(client))
	require.ErrorIs(t, err, context.Canceled)

	retry := s.send(pay())
	assert.True(t, retry.replayed())
	assert.Len(t, retry.body, 1_000_000)
	assert.Equal(t, 1, b.count())
}

func TestKeyStaysUsedAfterAHijack(t *testing.T) {
	h, b := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			io.WriteString(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nraw")
			conn.Close()
		}
	})
	s := newSite(t, h)
	assert.Equal(t, "raw", s.send(pay()).body)
	refused(t, s.send(pay()), 500, "response_not_kept")
	assert.Equal(t, 1, b.count())
}

func TestResponseIsSentOnlyOnceItIsSaved(t *testing.T) {
	w, store := httptest.NewRecorder(), newWire(memory())
	store.once("Finish", func(apply func() error) error {
		assert.Zero(t, w.Body.Len())
		return apply()
	})
	newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(&backend{}).ServeHTTP(w, pay())
	assert.Equal(t, "run 1", w.Body.String())
	assert.Equal(t, 1, store.count("Finish"))
}

func TestPanicReachesTheServerWithNothingSent(t *testing.T) {
	h, b := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
		io.WriteString(w, "half")
		panic("after the effect")
	})
	s := newSite(t, h)
	_, err := s.open(pay())
	require.Error(t, err)
	refused(t, s.send(pay()), 500, "outcome_unknown")
	assert.Equal(t, 1, b.count())
}

func TestGuardedResponseIsTheUnguardedOne(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"a write past Content-Length": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "2")
			io.WriteString(w, "{}")
			io.WriteString(w, "\n")
		},
		"an outer header deleted": func(w http.ResponseWriter, _ *http.Request) { w.Header().Del("Outer") },
		"sniffing turned off": func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Content-Type"] = nil
			io.WriteString(w, "<html>")
		},
		"a second status": func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusNoContent)
			w.WriteHeader(http.StatusTeapot)
			io.WriteString(w, "no body is allowed")
		},
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := guardedBackend(t, idempotency.Route{}, handler)
			s := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Outer", "1")
				w.Header()["Date"] = nil
				h.ServeHTTP(w, r)
			}))
			want := s.send(post("/", "", ""))
			for range 2 {
				got := s.send(pay())
				got.header.Del("Idempotent-Replayed")
				assert.Equal(t, want, got)
			}
		})
	}
}
