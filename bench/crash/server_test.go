//go:build unix

package crash_test

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/pgxstore"
	"github.com/idempotency/idempotency/sqlstore"
)

const (
	lease        = 300 * time.Millisecond
	wait         = 150 * time.Millisecond
	timeout      = 1200 * time.Millisecond
	settle       = 600 * time.Millisecond
	horizon      = timeout + settle
	storeTimeout = 400 * time.Millisecond
)

// A route is the path of one kind of guarded route.
type route string

const (
	plain         route = "/plain"
	reconciled    route = "/reconciled"
	transactional route = "/transactional"
	watched       route = "/watched"          // plain, but the watcher has a look-up
	plainStep     route = "/steps/plain"      // resumable, and pays in a plain step
	reconcileStep route = "/steps/reconciled" // the same, with Reconcile on that step
)

// mayEndUnknown reports whether nothing lets a lost payment run again.
func (r route) mayEndUnknown() bool { return r == plain || r == watched || r == plainStep }

func (r route) hasLookUp() bool { return r == reconciled || r == watched || r == reconcileStep }

func (r route) hasSteps() bool { return r == plainStep || r == reconcileStep }

var quiet = slog.New(slog.DiscardHandler)

// serverVariable has the serverConfig of a test binary that is to be a server.
const serverVariable = "CRASH_TEST_SERVER"

type serverConfig struct {
	Listen, Ledger  string
	Store           storeConfig
	Reckless, Watch bool
}

// A storeConfig is one server's way to the store.
type storeConfig struct {
	Kind   string
	Addrs  []string
	Via    map[string]string // the fault proxy before each address
	Name   string            // of the SQLite file, or of Sentinel's master
	Resend bool              // go-redis sends a command again after a lost reply

	Isolation pgx.TxIsoLevel // of pgxstore
}

func (c storeConfig) postgresURL() string {
	return "postgres://postgres@" + c.Via[c.Addrs[0]] + "/postgres?sslmode=disable"
}

type poolCloser struct{ pool *pgxpool.Pool }

func (c poolCloser) Close() error { c.pool.Close(); return nil }

// open returns the store, and the client or database under it.
func (c storeConfig) open(ctx context.Context) (idempotency.Store, io.Closer, error) {
	retries := -1
	if c.Resend {
		retries = 0
	}
	var client redis.UniversalClient
	switch c.Kind {
	case "redis":
		client = redis.NewClient(&redis.Options{Addr: c.Via[c.Addrs[0]], MaxRetries: retries})
	case "cluster":
		client = redis.NewClusterClient(&redis.ClusterOptions{
			Addrs: c.Addrs, MaxRedirects: retries,
			Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, c.Via[addr])
			},
		})
	case "sentinel":
		client = redis.NewFailoverClient(&redis.FailoverOptions{SentinelAddrs: c.Addrs, MasterName: c.Name})
	case "postgres":
		db, err := sql.Open("pgx", c.postgresURL())
		if err != nil {
			return nil, nil, err
		}
		db.SetMaxOpenConns(16)
		db.SetMaxIdleConns(16)
		store, err := sqlstore.NewPostgres(ctx, db, sqlstore.Config{Logger: quiet})
		return store, db, err
	case "pgx":
		pool, err := pgxpool.New(ctx, c.postgresURL()+"&pool_max_conns=16")
		if err != nil {
			return nil, nil, err
		}
		store, err := pgxstore.New(ctx, pool, pgxstore.Config{Isolation: c.Isolation, Logger: quiet})
		return store, poolCloser{pool}, err
	case "sqlite":
		db, err := sql.Open("sqlite", "file:"+c.Name)
		if err != nil {
			return nil, nil, err
		}
		store, err := sqlstore.NewSQLite(ctx, db, sqlstore.Config{Logger: quiet})
		return store, db, err
	default:
		return nil, nil, fmt.Errorf("no store of kind %q", c.Kind)
	}
	return idempotency.NewRedisStore(client, idempotency.RedisConfig{Logger: quiet}), client, nil
}

// A recklessStore takes a lapsed lease for a free key, as a plain lock does.
type recklessStore struct{ idempotency.Store }

func (s recklessStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	held, claimed, err := s.Store.Claim(ctx, w)
	if err == nil && !claimed && !held.Done && s.TakeOver(ctx, held.Owner, w) == nil {
		return idempotency.Record{}, true, nil
	}
	return held, claimed, err
}

// serve is the whole of a server process.
func serve(configJSON string) error {
	var cfg serverConfig
	if err := json.Unmarshal([]byte(configJSON), &cfg); err != nil {
		return err
	}
	store, _, err := cfg.Store.open(context.Background())
	if err != nil {
		return err
	}
	if cfg.Reckless {
		store = recklessStore{store}
	}
	guard, err := idempotency.New(store, idempotency.Config{
		Lease: lease, Wait: wait, Timeout: timeout, Settle: settle, StoreTimeout: storeTimeout, Logger: quiet,
	})
	if err != nil {
		return err
	}
	p := newPayer(cfg.Ledger)
	_, p.pgx = store.(*pgxstore.Store)
	routes := map[route]idempotency.Route{plain: {Required: true}, watched: {Required: true}, reconciled: {Required: true, Reconcile: p.reconcile}}
	if _, ok := store.(idempotency.TxStore); ok {
		routes[transactional] = idempotency.Route{Required: true, Transactional: true}
	}
	mux := http.NewServeMux()
	for path, r := range routes {
		mux.Handle("POST "+string(path), guard.Middleware(r)(p))
	}
	mux.Handle("POST /steps/", guard.Middleware(idempotency.Route{Required: true, Resume: time.Hour})(http.HandlerFunc(p.serveInSteps)))
	ended := make(chan error)
	if cfg.Watch {
		go func() { ended <- p.watch(guard) }()
	}
	go func() { ended <- http.ListenAndServe(cfg.Listen, mux) }()
	return <-ended
}

// A payer is the handler, in a server or as the proxy's backend. It does not
// heed its context, which makes it the harder kind to guard.
type payer struct {
	ledger string
	client *http.Client
	pgx    bool // it writes through pgxstore's transaction
}

func newPayer(ledger string) payer { return payer{ledger: ledger, client: newHTTPClient()} }

func newHTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 256}}
}

func (p payer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	this, err := p.pay(r.Context(), runOf(r))
	if err != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	status, body := this.response()
	w.WriteHeader(status)
	io.WriteString(w, body)
}

func runOf(r *http.Request) run {
	this := run{Route: route(r.URL.Path)}
	this.Attempt, _ = idempotency.AttemptFromContext(r.Context())
	if _, err := fmt.Sscan(r.Header.Get("Attempt-Server"), &this.Server); err != nil {
		panic(err)
	}
	if err := this.Sent.UnmarshalText([]byte(r.Header.Get("Attempt-Sent"))); err != nil {
		panic(err)
	}
	if json.NewDecoder(r.Body).Decode(&this) != nil {
		panic(http.ErrAbortHandler) // the proxy was killed as it sent
	}
	return this
}

func (p payer) pay(ctx context.Context, this run) (run, error) {
	noEffect := func() (run, error) {
		idempotency.Declare(ctx, idempotency.EffectNone)
		return this, errors.New("not paid")
	}
	this = p.tell(atStart, this)

	time.Sleep(this.Before)
	if this.Fate == decline {
		return noEffect()
	}
	if this.Fate == panicBefore {
		panic(http.ErrAbortHandler)
	}
	if p.insert(ctx, this) != nil {
		return noEffect()
	}
	if p.tell(atEffect, this).Late {
		return noEffect()
	}
	time.Sleep(this.After)
	if this.Fate == panicAfter {
		panic(http.ErrAbortHandler)
	}
	return this, nil
}

// insert writes the payment in the guard's transaction, if there is one.
func (p payer) insert(ctx context.Context, this run) (err error) {
	const statement = `INSERT INTO payments VALUES ($1, $2)`
	if tx, ok := pgxstore.TxFromContext(ctx); ok && p.pgx {
		defer tx.Rollback(ctx)
		_, err = tx.Exec(ctx, statement, this.Invoice, this.N)
	} else if tx, ok := sqlstore.TxFromContext(ctx); ok && !p.pgx {
		_, err = tx.ExecContext(ctx, statement, this.Invoice, this.N)
	}
	return err
}

func (p payer) tell(at stage, in run) (out run) {
	p.post(string(at), in, &out)
	return out
}

func (p payer) post(path string, in, out any) {
	body, _ := json.Marshal(in)
	resp, err := p.client.Post(p.ledger+"/"+path, "application/json", bytes.NewReader(body))
	if err == nil {
		defer resp.Body.Close()
		if body, err = io.ReadAll(resp.Body); err == nil {
			err = json.Unmarshal(body, out)
		}
	}
	if err != nil {
		panic(err)
	}
}

func (p payer) reconcile(r *http.Request) (*idempotency.Response, error) {
	var in run
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
		return nil, err
	}
	return p.find(fmt.Sprint("/payments/", in.Invoice))
}

func (p payer) find(path string) (*idempotency.Response, error) {
	resp, err := p.client.Get(p.ledger + path)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode == http.StatusNotFound {
		return nil, idempotency.ErrDidNotHappen
	}
	status, err := strconv.Atoi(resp.Header.Get("First-Status"))
	return &idempotency.Response{Status: status, Body: body}, err
}
