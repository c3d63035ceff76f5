package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"
)

const (
	watchPageSize = 1000
	watchWorkers  = 8

	// watchRest is how many times as long as a page took the watcher rests before the next.
	watchRest    = 99
	maxWatchRest = 5 * time.Second

	// watchHookTimeout bounds each look-up and each notice.
	watchHookTimeout = 30 * time.Second

	// maxRoundsBetweenAsks is how rarely a look-up that keeps failing is asked.
	maxRoundsBetweenAsks = 64

	// Notices wait for the round's look-ups, and found results for their notices. So a round
	// starts no more look-ups after this time, or once it holds results of this size.
	maxLookUpTime = time.Minute
	maxFoundBytes = 64 << 20
)

// WatchConfig sets up [Guard.Watch]. Its functions are called concurrently, for at most
// 8 records at once, with contexts that end after 30 seconds.
type WatchConfig struct {
	// Every is the pause between two rounds. The default is a minute.
	Every time.Duration

	// Reconcile has look-ups, as in [Route.Reconcile], by [RecordInfo.Operation] or by a
	// pattern of [http.ServeMux] that matches it. For [Do] and [Step], the response's
	// body is the JSON of the value.
	//
	// If the guard has a journal, a look-up is not asked where that lacks the attempt's
	// entry or has cut one of its fields.
	Reconcile map[string]func(context.Context, Unsettled) (*Response, error)

	// Notify tells someone. It is tried in each round until it succeeds, which the store
	// then notes, so that the watchers of one store tell of a finding once between them.
	// After an [*Error] with a RetryAfter they all wait that long, up to an hour.
	Notify func(context.Context, Unsettled) error

	// NotifyBurst, if set, is called once in place of Notify when a round has more than
	// three notices. It gets them all, the oldest first.
	NotifyBurst func(context.Context, []Unsettled) error
}

// Unsettled is a record that needs someone: it is unknown or unreadable, or is
// interrupted and nobody has come back for it within its Timeout plus Settle.
// Its Work has the scope and the key, by which a look-up knows whose write it is.
type Unsettled struct {
	RecordInfo

	// Fields are from the lost attempt's own journal entry, if there is one.
	Fields map[string]string

	// Finding is for Notify. [EffectDone]: the look-up found the result, which is saved
	// next, or has been if Notify kept failing. [EffectNone]: it did not happen and no longer
	// can, so the work is still owed. [EffectUnknown]: nothing can tell.
	Finding Effect

	journaled bool
	scope     string // as in Entry
}

// InScope reports whether the lost attempt is known to have had this scope. Only its journal entry can tell.
func (u Unsettled) InScope(scope string) bool { return u.journaled && u.scope == ScopeHash(scope) }

// A WatchObserver is an [Observer] that is also told what each round of [Guard.Watch] finds.
type WatchObserver interface {
	Observer

	// Unsettled is called with the number of [Unsettled] records, and the age of the oldest.
	Unsettled(count int, oldest time.Duration)
}

// Watch finds unknown outcomes that no retry comes for, until ctx ends. It logs each
// once, asks its look-up, and tells someone. It saves a result that is found, and never
// frees a key. It returns an error only for a mistake in cfg.
//
// It rests between the pages of its listing, so as to take about 1% of a store's time.
func (g *Guard) Watch(ctx context.Context, cfg WatchConfig) error {
	w := watcher{g: g, cfg: cfg, patterns: http.NewServeMux()}
	w.cfg.Reconcile = maps.Clone(cfg.Reconcile)
	w.cfg.Every = cmp.Or(cfg.Every, time.Minute)
	check := checkOf("WatchConfig")
	check.Duration("Every", cfg.Every)
	if cfg.NotifyBurst != nil && cfg.Notify == nil {
		check.Add(errors.New("idempotency: WatchConfig.NotifyBurst needs Notify, for the notices that come alone"))
	}
	for name, hook := range cfg.Reconcile {
		check.Add(w.register(name, hook))
	}
	if err := check.Err(); err != nil {
		return err
	}
	for {
		w.round(ctx)
		if !sleep(ctx, w.cfg.Every) {
			return nil
		}
	}
}

// sleep reports whether ctx has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

type watcher struct {
	g        *Guard
	cfg      WatchConfig
	patterns *http.ServeMux
	cases    map[claimKey]*watchCase
}

// A watchCase is what the watcher has done about one attempt.
type watchCase struct {
	owner      Owner
	unsettled  Unsettled
	journalErr error  // of the last search for its entry
	logged     State  // the state that the log has
	told       Effect // the last finding that someone was told, of the record in this state
	failures   int    // of the look-up, in a row
	skip       int    // rounds until it is asked again
	refused    bool   // Notify has failed to take its found result
}

// update takes in the record as it was just read.
func (c *watchCase) update(g *Guard, f *foundRecord) {
	if c.unsettled.State != f.state {
		c.told, c.skip = 0, 0
	}
	c.owner, c.unsettled.RecordInfo = f.Owner, g.describe(f)
	if f.told.interrupted == (f.state == StateInterrupted) && isNews(f.told.finding, c.told) {
		c.told = f.told.finding
	}
}

// isNews reports whether a finding says more than what was told. An instance that lacks
// the look-up must not follow another's "it did not happen" with "nothing can tell".
func isNews(finding, told Effect) bool {
	byWeight := []Effect{0, EffectUnknown, EffectNone, EffectDone}
	return slices.Index(byWeight, finding) > slices.Index(byWeight, told)
}

// isDue reports whether this round is to ask the look-up, or to find that there is none.
func (c *watchCase) isDue() bool { return c.told == 0 || c.told != EffectNone && c.skip <= 0 }

// A watchHook is a look-up, which a ServeMux can hold.
type watchHook func(context.Context, Unsettled) (*Response, error)

func (watchHook) ServeHTTP(http.ResponseWriter, *http.Request) {}

var looksLikePattern = regexp.MustCompile(`^([A-Z]+ +)?/`)

func (w *watcher) register(name string, hook watchHook) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("idempotency: WatchConfig.Reconcile: %v", p)
		}
	}()
	if hook == nil {
		return fmt.Errorf("idempotency: WatchConfig.Reconcile has a nil function for %q", name)
	}
	if looksLikePattern.MatchString(name) {
		w.patterns.Handle(name, hook)
	}
	return nil
}

func (w *watcher) hookFor(operation string) watchHook {
	if hook := w.cfg.Reconcile[operation]; hook != nil {
		return hook
	}
	method, path, _ := strings.Cut(operation, " ")
	target, err := url.ParseRequestURI(path)
	if err != nil {
		return nil
	}
	handler, _ := w.patterns.Handler(&http.Request{Method: method, URL: target})
	hook, _ := handler.(watchHook)
	return hook
}

func (f *foundRecord) needsSomeone() bool {
	return f.state == StateUnknown || f.state == StateUnreadable || f.state == StateInterrupted && f.settlesIn() == 0
}

func (w *watcher) round(ctx context.Context) {
	due := w.list(ctx)
	w.readJournal(ctx, due)

	var (
		mu         sync.Mutex
		findings   []*finding
		foundBytes int
	)
	lookingUp, enough := context.WithTimeout(ctx, maxLookUpTime)
	defer enough()
	inWorkers(lookingUp, due, func(c *watchCase) {
		if n := w.attend(ctx, c); n != nil {
			mu.Lock()
			defer mu.Unlock()
			findings = append(findings, n)
			if foundBytes += len(n.result.Body); foundBytes > maxFoundBytes {
				enough()
			}
		}
	})
	if w.cfg.Notify != nil && ctx.Err() == nil {
		w.tell(ctx, findings)
	}
}

// inWorkers calls do for a few items at once, and starts on no more once ctx has ended.
func inWorkers[T any](ctx context.Context, items []T, do func(T)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	workers := make(chan struct{}, watchWorkers)
	for _, item := range items {
		if workers <- struct{}{}; ctx.Err() != nil {
			return
		}
		wg.Go(func() {
			defer func() { <-workers }()
			do(item)
		})
	}
}

// list brings the cases up to date, and returns those that have something to be done. Their
// order is random, so that slow look-ups cannot keep the same ones waiting in every round.
func (w *watcher) list(ctx context.Context) (due []*watchCase) {
	cases, oldest := map[claimKey]*watchCase{}, time.Duration(0)
	err := w.g.scan(ctx, watchPageSize, watchRest, func(f *foundRecord) bool {
		if key := (claimKey{f.ID, f.Owner}); f.needsSomeone() {
			cases[key], oldest = cmp.Or(w.cases[key], new(watchCase)), max(oldest, f.Age)
			cases[key].update(w.g, f)
		}
		return true
	})
	if ctx.Err() != nil {
		return nil
	}
	if err != nil {
		w.warn(ctx, "idempotency: the watcher could not list all records", err)
		maps.Copy(cases, w.cases)
	} else if o, ok := w.g.cfg.Observer.(WatchObserver); ok {
		w.g.cfg.observe(func(Observer) { o.Unsettled(len(cases), oldest) })
	}
	w.cases = cases
	for _, c := range cases {
		if c.skip--; c.isDue() || c.logged != c.unsettled.State {
			due = append(due, c)
		}
	}
	return due
}

// reread returns c's record, and reports whether that is still as it was listed.
func (w *watcher) reread(ctx context.Context, c *watchCase) (foundRecord, bool) {
	id := c.unsettled.ID
	f, err := w.g.find(ctx, id)
	if errors.Is(err, ErrRecordUnreadable) {
		f, err = foundRecord{Record: Record{ID: id, Owner: c.owner}, state: StateUnreadable}, nil
		if left, _ := w.g.findNote(ctx, noteOfNotice, id, c.owner); left != noNote {
			f.told.finding = EffectUnknown
		}
	}
	if err != nil || f.Owner != c.owner || f.state != c.unsettled.State || !f.needsSomeone() || w.g.pending.find(id, c.owner) != nil {
		return f, false
	}
	c.update(w.g, &f)
	return f, true
}

// A finding is what a round has learned of a case, which is in its Unsettled.Finding.
type finding struct {
	*watchCase
	record foundRecord
	result Result // if one was found
}

// attend logs a case and asks its look-up. It returns a finding that someone is to be told.
func (w *watcher) attend(ctx context.Context, c *watchCase) *finding {
	f, ok := w.reread(ctx, c) // the listing may be minutes old
	if !ok {
		return nil
	}
	u := &c.unsettled
	if c.logged != f.state {
		c.logged = f.state
		w.log(ctx, slog.LevelError, "idempotency: a record is unsettled", u, nil)
	}
	if !c.isDue() {
		return nil
	}

	found, err := w.lookUp(ctx, &f, c)
	switch {
	case err == nil:
		u.Finding = EffectDone
	case !errors.Is(err, ErrDidNotHappen):
		u.Finding, c.skip = EffectUnknown, min(1<<min(c.failures, 16), maxRoundsBetweenAsks)
		if c.failures++; c.failures == 1 && !errors.Is(err, errNoLookUp) {
			w.log(ctx, slog.LevelWarn, "idempotency: the watcher could not look a record up", u, err)
		}
	case f.settlesIn() > 0:
		return nil
	default:
		u.Finding = EffectNone
	}

	n := &finding{c, f, found}
	if w.cfg.Notify != nil && isNews(u.Finding, c.told) {
		return n
	}
	w.actOn(ctx, n)
	return nil
}

// actOn does what follows from a finding, once its notice is seen to.
func (w *watcher) actOn(ctx context.Context, n *finding) {
	u, f := &n.unsettled, n.record
	if n.told = u.Finding; u.Finding == EffectDone {
		w.save(ctx, &f, u, n.result)
	} else if u.Finding == EffectNone {
		w.log(ctx, slog.LevelWarn, "idempotency: a lost attempt did not happen, so its work is still owed", u, nil)
	}
}

var errNoLookUp = errors.New("there is no look-up")

func (w *watcher) lookUp(ctx context.Context, f *foundRecord, c *watchCase) (res Result, err error) {
	u := c.unsettled
	hook := w.hookFor(u.Operation)
	switch {
	case hook == nil || f.state == StateUnreadable || f.lost:
		return res, errNoLookUp
	case w.g.cfg.Journal != nil && !u.journaled:
		return res, cmp.Or(c.journalErr, errors.New("the journal has no entry of the attempt"))
	case mayBeCut(u.Operation, maxOperationBytes):
		return res, errors.New("the operation's name may have been cut")
	}
	for name, value := range u.Fields {
		if mayBeCut(value, maxFieldBytes) {
			return res, fmt.Errorf("the journal may not have the whole value of %q", name)
		}
	}
	u.Finding, u.Fields = 0, maps.Clone(u.Fields)
	err = callHook(forLookUp(ctx, f, false), func(ctx context.Context) error {
		found, err := hook(ctx, u)
		if err == nil {
			res, err = found.result(f.front)
		}
		return err
	})
	return res, err
}

// An attemptName is an attempt as the journal and notices know it.
type attemptName struct {
	id      ID
	attempt string
}

func (u Unsettled) name() attemptName { return attemptName{u.ID, u.Attempt} }

// mayBeCut reports whether clip may have changed s.
func mayBeCut(s string, limit int) bool {
	return len(s) > limit-utf8.UTFMax || strings.ContainsRune(s, utf8.RuneError)
}

// callHook calls a function of the user's, on a goroutine that has no server above it to recover.
func callHook(ctx context.Context, hook func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, watchHookTimeout)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	return hook(ctx)
}

// save does what a retry would with the result that its look-up found.
func (w *watcher) save(ctx context.Context, lost *foundRecord, u *Unsettled, found Result) {
	a := attempt{g: w.g, call: Call{Front: lost.front, Operation: lost.operation, Pattern: withoutPath(lost.front, lost.operation), Fields: u.Fields, TTL: lost.ttl}}
	a.open()
	defer a.close()
	a.id, a.self, a.scopeHash = lost.ID, lost.identity, u.scope
	if lost.step != nil {
		a.call.step = &stepCall{stepRef: *lost.step, id: lost.ID}
	}
	if ans, ok := a.adopt(ctx, lost, found); ok {
		a.report(ctx, &ans)
		w.log(ctx, slog.LevelInfo, "idempotency: the watcher found a lost attempt's result", u, nil)
	}
}

func (w *watcher) log(ctx context.Context, level slog.Level, msg string, u *Unsettled, err error) {
	attrs := []slog.Attr{slog.String("id", u.ID.String()), slog.String("state", string(u.State)), slog.String("operation", withoutPath(u.Front, u.Operation))}
	if err != nil {
		attrs = append(attrs, slog.Any("error", err))
	}
	w.g.cfg.logger().LogAttrs(ctx, level, msg, attrs...)
}

func (w *watcher) warn(ctx context.Context, msg string, err error) {
	w.g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, msg, slog.Any("error", err))
}
