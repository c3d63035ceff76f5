package main

import (
	"bufio"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	lease = time.Second

	// patience is reached only when something is broken.
	patience = time.Minute
)

func TestMain(m *testing.M) {
	if os.Getenv("BE_THE_SHOP") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// A world is what outlives a shop: its database and its providers.
type world struct {
	t  *testing.T
	pg *testenv.Postgres
	db *sql.DB

	mu      sync.Mutex
	charges map[string]charge // by key, which is also the id
	mails   []message         // the index is the id
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, pg: testenv.StartPostgres(t), charges: map[string]charge{}}
	var err error
	w.db, err = sql.Open("pgx", w.pg.URL)
	require.NoError(t, err)
	t.Cleanup(func() { w.db.Close() })
	return w
}

// An instance is a shop in a process of its own. All that it sends or is sent
// passes a point, at which a test can kill it.
type instance struct {
	*testenv.Process
	url string
	out *bufio.Reader

	mu       sync.Mutex
	fatal    func(point string) bool
	killedAt string
}

func (w *world) start(args ...string) *instance {
	in := new(instance)
	providers := httptest.NewServer(w.providers(in))
	w.t.Cleanup(providers.Close)
	cmd := exec.Command(os.Args[0], append([]string{
		"-db", strings.Replace(w.pg.URL, w.pg.Addr, w.relayDatabase(in), 1), "-listen", "127.0.0.1:0",
		"-payments", providers.URL + "/charges", "-mail", providers.URL + "/mails", "-lease", lease.String(), "-timeout", "3s",
	}, args...)...)
	cmd.Env = append(os.Environ(), "BE_THE_SHOP=1")
	stdout, err := cmd.StdoutPipe()
	require.NoError(w.t, err)
	in.Process, in.out = testenv.StartProcess(w.t, cmd), bufio.NewReader(stdout)
	line, err := in.out.ReadString('\n')
	require.NoError(w.t, err)
	in.url = strings.TrimSpace(strings.TrimPrefix(line, "serving on "))
	return in
}

// dies reports whether the instance was killed at this point.
func (in *instance) dies(point string) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.fatal == nil || !in.fatal(point) {
		return false
	}
	in.fatal, in.killedAt = nil, point
	in.Kill()
	return true
}

// dieOver sends one request, and returns the point that was fatal, if any.
func (in *instance) dieOver(c cart, fatal func(point string) bool) string {
	in.mu.Lock()
	in.fatal = fatal
	in.mu.Unlock()
	in.send(c)
	in.mu.Lock()
	defer in.mu.Unlock()
	in.fatal = nil
	in.Kill()
	return in.killedAt
}

// send gives a status of zero if no answer came. The address serves as the key.
func (in *instance) send(c cart) (status int, body string) {
	text, _ := json.Marshal(c)
	req, _ := http.NewRequest("POST", in.url+"/checkout", strings.NewReader(string(text)))
	req.Header.Set("Idempotency-Key", c.Email)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, _ = io.ReadAll(resp.Body)
	if resp.Header.Get("Idempotency-Error") == "outcome_unknown" && resp.Header.Get("X-Should-Retry") != "true" {
		return 0, string(text)
	}
	return resp.StatusCode, string(text)
}

func (in *instance) sendUntilAnswered(c cart) (status int, body string) {
	for began := time.Now(); ; time.Sleep(lease / 4) {
		status, body = in.send(c)
		if status != http.StatusConflict && status != http.StatusServiceUnavailable || time.Since(began) > patience {
			return status, body
		}
	}
}

// relayDatabase makes a point of every message, in either direction. So each
// statement is cut off once before it is applied, and once after.
func (w *world) relayDatabase(in *instance) (addr string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(w.t, err)
	w.t.Cleanup(func() { listener.Close() })
	relay := func(from, to net.Conn, point string) {
		defer from.Close()
		defer to.Close()
		for buf := make([]byte, 64<<10); ; {
			n, err := from.Read(buf)
			if err != nil || in.dies(point) {
				return
			}
			if _, err := to.Write(buf[:n]); err != nil {
				return
			}
		}
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", w.pg.Addr)
			if err != nil {
				client.Close()
				continue
			}
			go relay(client, server, "before a statement")
			go relay(server, client, "after a statement")
		}
	}()
	return listener.Addr().String()
}

func (w *world) providers(in *instance) http.Handler {
	effect := func(name string, apply func()) {
		if in.dies("before the " + name) {
			return
		}
		if in.dies("inside the " + name) {
			time.Sleep(2 * lease) // it lands when the retry has taken over
		}
		w.mu.Lock()
		apply()
		w.mu.Unlock()
		in.dies("after the " + name)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", func(rw http.ResponseWriter, r *http.Request) {
		var c charge
		assert.NoError(w.t, json.NewDecoder(r.Body).Decode(&c))
		effect("charge", func() {
			if c.Card == "declined" {
				rw.WriteHeader(http.StatusPaymentRequired)
				return
			}
			key := r.Header.Get("Idempotency-Key")
			w.charges[key] = c
			fmt.Fprintf(rw, `{"id":%q}`, key)
		})
	})
	mux.HandleFunc("POST /mails", func(rw http.ResponseWriter, r *http.Request) {
		var m message
		assert.NoError(w.t, json.NewDecoder(r.Body).Decode(&m))
		effect("mail", func() {
			fmt.Fprintf(rw, `{"id":"%d"}`, len(w.mails))
			w.mails = append(w.mails, m)
		})
	})
	mux.HandleFunc("GET /mails", func(rw http.ResponseWriter, r *http.Request) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for id, m := range w.mails {
			if fmt.Sprint(m.Order) == r.FormValue("order") {
				fmt.Fprintf(rw, `{"id":"%d"}`, id)
				return
			}
		}
		http.NotFound(rw, r)
	})
	return mux
}

// effects has the ids of what was done for one cart.
type effects struct{ orders, charges, mails []string }

func (w *world) effectsOf(c cart) (e effects) {
	var orders string
	require.NoError(w.t, w.db.QueryRow(`SELECT coalesce(string_agg(id::text, ' '), '') FROM orders WHERE email = $1`, c.Email).Scan(&orders))
	e.orders = append(e.orders, strings.Fields(orders)...)
	w.mu.Lock()
	defer w.mu.Unlock()
	for id, charged := range w.charges {
		if charged.Card == c.Card {
			e.charges = append(e.charges, id)
		}
	}
	for id, m := range w.mails {
		if m.To == c.Email {
			e.mails = append(e.mails, fmt.Sprint(id))
		}
	}
	return e
}

func (w *world) unitsSold() (n int) {
	require.NoError(w.t, w.db.QueryRow(`SELECT 1000 - units FROM stock`).Scan(&n))
	return n
}
