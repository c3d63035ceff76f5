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

	// Notify tells someone. It is tried in each round until it succeeds, which the record
	// then notes. Instances that come to a record at the same moment may each tell of it.
	Notify func(context.Context, Unsettled) error
}

// Unsettled is a record that needs someone: it is unknown or unreadable, or is
// interrupted and nobody has come back for it within its Timeout plus Settle.
type Unsettled struct {
	RecordInfo

	// Fields are from the lost attempt's own journal entry, if there is one.
	Fields map[string]string

	// Finding is for Notify. [EffectDone]: the look-up found the result, which is saved
	// next. [EffectNone]: it did not happen and no longer can, so the work is still owed.
	// [EffectUnknown]: nothing can tell.
	Finding Effect

	journaled bool
	scope     string // as in Entry
}

// InScope reports whether the lost attempt is known to have had this scope. Only its journal entry can tell.
func (u Unsettled) InScope(scope string) bool { return u.journaled && u.scope == hashScope(scope) }

// A WatchObserver is an [Observer] that is also told what each round of [Guard.Watch] finds.
type WatchObserver interface {
	Observer

	// Unsettled is called with the number of [Unsettled] records, and the age of the oldest.
	Unsettled(count int, oldest time.Duration)
}

// Watch finds unknown outcomes that no retry comes for, until ctx ends. It logs each
// once, asks its look-up, and tells someone. It saves a result that is found, after it
// has told of it, and never frees a key. It returns an error only for a mistake in cfg.
//
// It rests between the pages of its listing, so as to take about 1% of a store's time.
func (g *Guard) Watch(ctx context.Context, cfg WatchConfig) error {
	w := watcher{g: g, cfg: cfg, patterns: http.NewServeMux()}
	w.cfg.Reconcile = maps.Clone(cfg.Reconcile)
	check := checkOf("WatchConfig")
	check.Duration("Every", cfg.Every)
	for name, hook := range cfg.Reconcile {
		check.Add(w.register(name, hook))
	}
	if err := check.Err(); err != nil {
		return err
	}
	for {
		w.round(ctx)
		if !sleep(ctx, cmp.Or(cfg.Every, time.Minute)) {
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
	unsettled Unsettled
	state     State  // as it was logged and told
	told      Effect // the last finding that Notify took
	failures  int    // of the look-up, in a row
	skip      int    // rounds until it is asked again
}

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
	cases, oldest := map[claimKey]*watchCase{}, time.Duration(0)
	err := w.g.scan(ctx, watchPageSize, watchRest, func(f *foundRecord) bool {
		if key := (claimKey{f.ID, f.Owner}); f.needsSomeone() {
			cases[key], oldest = cmp.Or(w.cases[key], new(watchCase)), max(oldest, f.Age)
		}
		return true
	})
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		w.g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: the watcher could not list all records", slog.Any("error", err))
		maps.Copy(cases, w.cases)
	} else if o, ok := w.g.cfg.Observer.(WatchObserver); ok {
		w.g.cfg.observe(func(Observer) { o.Unsettled(len(cases), oldest) })
	}
	w.cases = cases

	var wg sync.WaitGroup
	defer wg.Wait()
	workers := make(chan struct{}, watchWorkers)
	for key, c := range cases {
		if workers <- struct{}{}; ctx.Err() != nil {
			return
		}
		wg.Go(func() {
			defer func() { <-workers }()
			w.attend(ctx, key, c)
		})
	}
}

// attend does what is due for one attempt.
func (w *watcher) attend(ctx context.Context, key claimKey, c *watchCase) {
	// The listing may be minutes old.
	f, err := w.g.find(ctx, key.id)
	if errors.Is(err, ErrRecordUnreadable) {
		f, err = foundRecord{Record: Record{ID: key.id, Owner: key.owner}, state: StateUnreadable}, nil
	}
	if err != nil || f.Owner != key.owner || !f.needsSomeone() || w.g.pending.find(key.id, key.owner) != nil {
		return
	}
	u := &c.unsettled
	if u.RecordInfo = w.g.describe(&f); c.state != f.state {
		c.state, c.told, c.skip = f.state, 0, 0
		w.log(ctx, slog.LevelError, "idempotency: a record is unsettled", u, nil)
	}
	if f.told.finding != 0 && f.told.interrupted == (f.state == StateInterrupted) {
		c.told = f.told.finding
	}
	if c.skip--; c.told == EffectNone || c.told != 0 && c.skip > 0 {
		return
	}

	found, err := w.lookUp(ctx, &f, u)
	switch {
	case err == nil:
		u.Finding = EffectDone
	case !errors.Is(err, ErrDidNotHappen):
		u.Finding, c.skip = EffectUnknown, min(1<<min(c.failures, 16), maxRoundsBetweenAsks)
		if c.failures++; c.failures == 1 && !errors.Is(err, errNoLookUp) {
			w.log(ctx, slog.LevelWarn, "idempotency: the watcher could not look a record up", u, err)
		}
	case f.settlesIn() > 0:
		return
	default:
		u.Finding = EffectNone
	}

	if c.told != u.Finding && w.cfg.Notify != nil {
		if err := callHook(ctx, *u, w.cfg.Notify); err != nil {
			w.log(ctx, slog.LevelWarn, "idempotency: a notice failed, and will be tried again", u, err)
			return
		}
		w.noteTold(ctx, &f, u.Finding)
	}
	if c.told = u.Finding; u.Finding == EffectDone {
		w.save(ctx, &f, u, found)
	} else if u.Finding == EffectNone {
		w.log(ctx, slog.LevelWarn, "idempotency: a lost attempt did not happen, so its work is still owed", u, nil)
	}
}

// noteTold keeps other instances, and this one after a restart, from telling the same again.
// If it fails they do, which harms nothing.
func (w *watcher) noteTold(ctx context.Context, seen *foundRecord, finding Effect) {
	if finding == EffectDone || seen.state == StateUnreadable {
		return // the result is saved next, or there is nothing to write in
	}
	rec := seen.record
	rec.told = notice{finding: finding, interrupted: seen.state == StateInterrupted}
	_ = w.g.store.replace(ctx, seen.Record, Write{ID: seen.ID, Owner: seen.Owner, Data: rec.appendTo(nil), TTL: keepExpiry}, false)
}

var errNoLookUp = errors.New("there is no look-up")

func (w *watcher) lookUp(ctx context.Context, f *foundRecord, u *Unsettled) (res Result, err error) {
	if f.state == StateUnreadable || f.lost {
		return res, errNoLookUp
	}
	incomplete := w.readJournal(ctx, u)
	hook := w.hookFor(u.Operation)
	switch {
	case hook == nil:
		return res, errNoLookUp
	case incomplete != nil:
		return res, incomplete
	case mayBeCut(u.Operation, maxOperationBytes):
		return res, errors.New("the operation's name may have been cut")
	}
	err = callHook(forLookUp(ctx, f, false), *u, func(ctx context.Context, u Unsettled) error {
		u.Finding = 0
		found, err := hook(ctx, u)
		if err == nil {
			res, err = found.result(f.front)
		}
		return err
	})
	return res, err
}

// readJournal fills in what the attempt's entry says, and fails if a look-up could not go by that.
func (w *watcher) readJournal(ctx context.Context, u *Unsettled) error {
	if w.g.cfg.Journal == nil {
		return nil
	}
	if !u.journaled {
		ctx, cancel := context.WithTimeout(ctx, watchHookTimeout)
		defer cancel()
		for e, err := range w.g.cfg.Journal.Search(ctx, Query{ID: u.ID, Since: u.Time.Add(-time.Minute)}) {
			if err != nil {
				return err
			}
			if e.Attempt == u.Attempt {
				u.Fields, u.scope, u.journaled = e.Fields, e.Scope, true
				break
			}
		}
	}
	if !u.journaled {
		return errors.New("the journal has no entry of the attempt")
	}
	for name, value := range u.Fields {
		if mayBeCut(value, maxFieldBytes) {
			return fmt.Errorf("the journal may not have the whole value of %q", name)
		}
	}
	return nil
}

// mayBeCut reports whether clip may have changed s.
func mayBeCut(s string, limit int) bool {
	return len(s) > limit-utf8.UTFMax || strings.ContainsRune(s, utf8.RuneError)
}

// callHook calls a function of the user's, on a goroutine that has no server above it to recover.
func callHook(ctx context.Context, u Unsettled, hook func(context.Context, Unsettled) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, watchHookTimeout)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	u.Fields = maps.Clone(u.Fields)
	return hook(ctx, u)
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
