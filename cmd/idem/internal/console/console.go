// Package console serves the web pages of "idem console". Package operator gives
// their answers, as it does those of the command line.
package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

const (
	// maxBusy is how many requests read the store at once. As many as maxWaiting wait their turn.
	maxBusy, maxWaiting = 4, 64

	maxFormBytes   = 1 << 20
	requestTimeout = 2 * time.Minute
)

// Config sets up a [Console]. It needs a Token, a UserHeader or both.
type Config struct {
	Backend backend.Options // less Access

	Token      string
	UserHeader string   // a sign-in proxy names the user in it
	Hosts      []string // the names to answer to, besides localhost and its own address
	User       string   // the name that the form suggests, if there is no UserHeader
	ReadOnly   bool
}

// A Console is the handler of all the pages.
type Console struct {
	http.Handler
	cfg Config

	busy, admitted chan struct{}

	background context.Context
	stop       context.CancelFunc
	scans      sync.WaitGroup
	activity   scan[activity]
	reports    map[string]*scan[report.Report] // by period
	described  descriptions
	sent       sentForms
}

// New returns a console, which must be closed. It fails if neither the store nor the journal opens.
func New(ctx context.Context, cfg Config) (*Console, error) {
	if cfg.Token == "" && cfg.UserHeader == "" {
		return nil, errors.New("the console needs a token or a user's header")
	}
	src := &operator.Sources{Options: cfg.Backend}
	defer src.Close()
	if _, err := src.Store(ctx); err != nil {
		if _, journalErr := src.Journal(ctx); journalErr != nil {
			return nil, err
		}
	}
	c := &Console{
		cfg: cfg, busy: make(chan struct{}, maxBusy), admitted: make(chan struct{}, maxBusy+maxWaiting),
		reports: map[string]*scan[report.Report]{},
	}
	c.background, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	for _, p := range periods {
		c.reports[p.Name] = new(scan[report.Report])
	}

	private := http.NewServeMux()
	private.Handle("GET /{$}", c.page(c.home))
	private.Handle("GET /stats", c.page(c.stats))
	private.Handle("GET /search", c.page(c.search))
	private.Handle("GET /find", c.page(c.find))
	private.Handle("GET /records/{id}", c.page(c.record))
	private.Handle("POST /records/{id}", c.page(c.settle))
	private.Handle("GET /failures", c.page(c.failures))
	private.Handle("GET /settle", c.page(c.offerBatch))
	private.Handle("POST /settle", c.page(c.settleBatch))
	private.Handle("GET /report", c.page(c.report))
	private.Handle("/", c.page(func(*visit) error { return refusal{http.StatusNotFound, "There is no such page."} }))

	mux := http.NewServeMux()
	mux.Handle("GET /static/", http.FileServerFS(static))
	mux.HandleFunc("POST /sign-in", c.signIn)
	mux.Handle("/", c.signedIn(private))
	c.Handler = http.MaxBytesHandler(c.ownSite(mux), maxFormBytes)
	return c, nil
}

// Close ends the work in the background. Call it when no request is being served.
func (c *Console) Close() {
	c.stop()
	c.scans.Wait()
}

// A visit is one request for a page. It opens the store and the journal afresh, as a
// command does, so that no page rests on a connection or a file that has since been replaced.
type visit struct {
	*http.Request
	w      http.ResponseWriter
	src    *operator.Sources
	digest string // of its form, once that is needed
	frame
}

// A refusal is an error that is the request's fault.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

func badRequest(format string, args ...any) error {
	return refusal{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

func (c *Console) newVisit(w http.ResponseWriter, r *http.Request) *visit {
	v := &visit{Request: r, w: w}
	v.src = &operator.Sources{Options: c.cfg.Backend, Warn: func(text string) { v.Warnings = append(v.Warnings, c.sentence(text)) }}
	return v
}

func (c *Console) page(serve func(*visit) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		v := c.newVisit(w, r.WithContext(ctx))
		v.SignedIn, v.User, v.ReadOnly = true, c.user(r), c.cfg.ReadOnly
		if err := c.inTurn(v, serve); err != nil {
			c.fail(v, err)
		}
	})
}

func (c *Console) inTurn(v *visit, serve func(*visit) error) error {
	tooBusy := refusal{http.StatusServiceUnavailable, "The console is busy with other requests. Try again."}
	select {
	case c.admitted <- struct{}{}:
		defer func() { <-c.admitted }()
	default:
		return tooBusy
	}
	select {
	case c.busy <- struct{}{}:
		defer func() { <-c.busy }()
	case <-v.Context().Done():
		return tooBusy
	}
	defer v.src.Close()
	return serve(v)
}
