//go:build unix

package crash_test

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	serverCount = 3

	// patience is reached only when something is broken.
	patience = 90 * time.Second
)

// A backing is a running store.
type backing struct {
	config  storeConfig
	restart func(pick int) // nil if the store is no process of its own
	url     string         // of PostgreSQL, past every fault proxy
}

var durable = []string{"--appendonly", "yes", "--appendfsync", "always"}

func startRedis(t *testing.T) backing {
	r := testenv.StartRedis(t, durable...)
	return backing{config: storeConfig{Kind: "redis", Addrs: []string{r.Addr}}, restart: func(int) { r.Restart() }}
}

func startCluster(t *testing.T) backing {
	c := testenv.StartRedisCluster(t, durable...)
	return backing{
		config:  storeConfig{Kind: "cluster", Addrs: c.Addrs},
		restart: func(pick int) { c.Nodes[pick%len(c.Nodes)].Restart() },
	}
}

func startPostgres(t *testing.T) backing {
	p := testenv.StartPostgres(t, "-c", "max_connections=200")
	return backing{config: storeConfig{Kind: "postgres", Addrs: []string{p.Addr}}, restart: func(int) { p.Restart() }, url: p.URL}
}

func startPgx(level pgx.TxIsoLevel) func(*testing.T) backing {
	return func(t *testing.T) backing {
		b := startPostgres(t)
		b.config.Kind, b.config.Isolation = "pgx", level
		return b
	}
}

func startSQLite(t *testing.T) backing {
	return backing{config: storeConfig{Kind: "sqlite", Name: filepath.Join(t.TempDir(), "records.db")}}
}

// connect gives one user of the store a network of its own, which can fail alone.
func (b backing) connect(t *testing.T) (storeConfig, []*testenv.FaultProxy) {
	config := b.config
	config.Via = map[string]string{}
	var links []*testenv.FaultProxy
	for _, addr := range config.Addrs {
		link := testenv.NewFaultProxy(t, addr)
		config.Via[addr], links = link.Addr, append(links, link)
	}
	return config, links
}

// A setup is a store and the kind of servers before it.
type setup struct {
	name   string
	start  func(*testing.T) backing
	routes []route
	proxy  bool
	watch  bool

	losesWrites bool // so a retry may find only a mark
}

// A scenario is one run of the crash test.
type scenario struct {
	setup    setup
	intents  int
	schedule []step
	noPanics bool
	reckless bool
}

// A world is all that runs during a scenario.
type world struct {
	scenario
	t        *testing.T
	store    backing
	ledger   *ledger
	servers  []*server
	db       *sql.DB // has the effects of a transactional route
	upstream string  // of the proxies; they share one, since a record is bound to it
	client   *http.Client
	counts   counts
}

type server struct {
	addr    string
	links   []*testenv.FaultProxy
	launch  func() *testenv.Process
	process *testenv.Process
	killed  bool

	requests chan struct{} // one for each that is in flight
}

func newWorld(t *testing.T, sc scenario) *world {
	w := &world{scenario: sc, t: t, store: sc.setup.start(t), ledger: startLedger(t, sc), client: newHTTPClient()}
	t.Cleanup(w.client.CloseIdleConnections)
	if sc.setup.routes[0] == transactional {
		var err error
		w.db, err = sql.Open("pgx", w.store.url)
		require.NoError(t, err)
		t.Cleanup(func() { w.db.Close() })
		w.db.SetMaxIdleConns(0) // they would not outlive a restart
		_, err = w.db.ExecContext(t.Context(), `CREATE TABLE payments (invoice int, run int)`)
		require.NoError(t, err)
	}
	launcher := w.libraryLauncher
	if sc.setup.proxy {
		w.upstream, launcher = w.startUpstream(), w.proxyLauncher
	}
	for range serverCount {
		s := &server{addr: fmt.Sprint("127.0.0.1:", testenv.FreePort(t))}
		var config storeConfig
		config, s.links = w.store.connect(t)
		config.Resend = true
		s.launch = launcher(s.addr, config)
		s.process = s.launch()
		w.servers = append(w.servers, s)
	}
	return w
}

// revive starts the servers that were killed. No other may have ended.
func (w *world) revive() {
	for i, s := range w.servers {
		if s.killed {
			s.process, s.killed = s.launch(), false
		}
		require.False(w.t, closed(s.process.Exited()), "server %d ended by itself", i)
	}
}

func (w *world) libraryLauncher(addr string, store storeConfig) func() *testenv.Process {
	t := w.t
	config, err := json.Marshal(serverConfig{Listen: addr, Ledger: w.ledger.url, Store: store, Reckless: w.reckless, Watch: w.setup.watch})
	require.NoError(t, err)
	self, err := os.Executable()
	require.NoError(t, err)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	t.Cleanup(func() {
		log.Close()
		text, _ := os.ReadFile(log.Name())
		assert.Empty(t, string(text), "a server prints only a data race, a panic or why it ended")
	})
	return func() *testenv.Process {
		cmd := exec.Command(self)
		cmd.Env, cmd.Stderr = append(os.Environ(), serverVariable+"="+string(config)), log
		process := testenv.StartProcess(t, cmd)
		require.Eventually(t, func() bool {
			conn, err := net.Dial("tcp", addr)
			if err == nil {
				conn.Close()
			}
			return err == nil || closed(process.Exited())
		}, patience, 5*time.Millisecond)
		return process
	}
}

const proxyConfig = `
scope: single
routes:
  - match: POST /plain
    required: true
    effect: {503: none}
  - match: POST /reconciled
    intent: {fields: [invoice]}
    effect: {503: none}
    reconcile: {get: "/payments/{invoice}", found: ., absent: 404, status: 201}
`

func (w *world) startUpstream() (url string) {
	mux := http.NewServeMux()
	mux.Handle("POST /", newPayer(w.ledger.url))
	mux.HandleFunc("GET /payments/{invoice}", w.ledger.lookUp)
	backend := httptest.NewServer(mux)
	w.t.Cleanup(backend.Close)
	return backend.URL
}

func (w *world) proxyLauncher(addr string, store storeConfig) func() *testenv.Process {
	dir := w.t.TempDir()
	require.NoError(w.t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(proxyConfig), 0o600))
	args := strings.Fields(fmt.Sprintf(
		"proxy --config idem.yaml --listen %s --upstream %s --store redis://%s --lease %v --wait %v --timeout %v --settle %v",
		addr, w.upstream, store.Via[store.Addrs[0]], lease, wait, timeout, settle))
	return func() *testenv.Process { return testenv.StartIdem(w.t, dir, args...).Process }
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
