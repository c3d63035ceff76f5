package idemclient_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemclient"
)

const (
	stubURL = "http://stub.invalid/" // only ever given to a stub
	uuid    = `^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// A stub gives one answer to every request, and notes what it was sent.
type stub struct {
	status int
	header http.Header

	keys, bodies []string
	times        []time.Time
}

func (s *stub) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
		r.Body.Close()
	}
	s.keys = append(s.keys, r.Header.Get("Idempotency-Key"))
	s.bodies = append(s.bodies, string(body))
	s.times = append(s.times, time.Now())
	return &http.Response{StatusCode: s.status, Header: s.header.Clone(), Body: io.NopCloser(strings.NewReader("answer"))}, nil
}

func newPost(ctx context.Context, url string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, body)
	if err != nil {
		panic(err)
	}
	return req
}

type countedBody struct {
	io.Reader
	closes int
}

func (b *countedBody) Close() error { b.closes++; return nil }

func TestEveryAttemptHasTheSameKeyAndBodyAndTheRequestIsUnchanged(t *testing.T) {
	derive := func(_ *http.Request, body []byte) (string, error) { return "of-" + string(body), nil }
	for name, tc := range map[string]struct {
		header, context string
		derive          func(*http.Request, []byte) (string, error)
		want            string
	}{
		"the header first":   {`"h";v=1`, "c", derive, `^"h";v=1$`},
		"then the context":   {"", "a,b", derive, `^"a,b"$`},
		"then a derived key": {"", "", derive, `^of-pay$`},
		"nothing derived":    {"", "", func(*http.Request, []byte) (string, error) { return "", nil }, uuid},
		"else a UUID":        {"", "", nil, uuid},
	} {
		t.Run(name, func(t *testing.T) {
			ctx := t.Context()
			if tc.context != "" {
				ctx = idemclient.WithKey(ctx, tc.context)
			}
			once := &countedBody{Reader: strings.NewReader("pay")}
			for _, body := range []io.Reader{strings.NewReader("pay"), once} {
				req := newPost(ctx, stubURL, body)
				if tc.header != "" {
					req.Header.Set("Idempotency-Key", tc.header)
				}
				before := req.Clone(ctx)
				s := &stub{status: 503}
				_, err := (&idemclient.Transport{Base: s, DeriveKey: tc.derive, MaxAttempts: 3, Backoff: 1, MaxBufferBytes: 3}).RoundTrip(req)
				require.NoError(t, err)
				assert.Regexp(t, tc.want, s.keys[0])
				assert.Equal(t, []string{s.keys[0], s.keys[0], s.keys[0]}, s.keys)
				assert.Equal(t, []string{"pay", "pay", "pay"}, s.bodies)
				assert.Equal(t, before.Header, req.Header)
				assert.True(t, before.Body == req.Body && (before.GetBody == nil) == (req.GetBody == nil) && req.Context() == ctx)
			}
			assert.Equal(t, 1, once.closes)
		})
	}
}

func TestOnlyTheChosenMethodsAreWrites(t *testing.T) {
	s := &stub{status: 503}
	var key string
	transport := &idemclient.Transport{Methods: []string{"DELETE"}, Header: "x-request-key", Backoff: 1,
		Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
			key = r.Header.Get("X-Request-Key")
			return s.RoundTrip(r)
		})}
	req := newPost(t.Context(), stubURL, nil)
	transport.RoundTrip(req)
	assert.Empty(t, key)
	assert.Len(t, s.keys, 1)

	req.Method = "DELETE"
	transport.RoundTrip(req)
	assert.Regexp(t, uuid, key)
	assert.Len(t, s.keys, 6)
}

func TestBadInputFailsUnsentAndClosesTheBody(t *testing.T) {
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	deriving := func(key string, err error) idemclient.Transport {
		return idemclient.Transport{DeriveKey: func(*http.Request, []byte) (string, error) { return key, err }}
	}
	for want, tc := range map[string]struct {
		transport idemclient.Transport
		ctx       context.Context
		header    http.Header
		body      io.Reader
	}{
		"must not be negative":      {transport: idemclient.Transport{Backoff: -1}},
		"MaxBufferBytes (2)":        {transport: idemclient.Transport{MaxBufferBytes: 2}},
		"DeriveKey: no invoice":     {transport: deriving("", errors.New("no invoice"))},
		"not printable ASCII":       {transport: deriving("a\r\nb", nil)},
		"WithKey: the key is empty": {ctx: idemclient.WithKey(t.Context(), "")},
		"context canceled":          {ctx: canceled},
		"two different keys":        {header: http.Header{"Idempotency-Key": {"a"}, "idempotency-key": {"b"}}},
		"body: bad disk":            {body: iotest.ErrReader(errors.New("bad disk"))},
	} {
		t.Run(want, func(t *testing.T) {
			s := &stub{status: 200}
			tc.transport.Base = s
			body := &countedBody{Reader: strings.NewReader("pay")}
			if tc.body != nil {
				body.Reader = tc.body
			}
			if tc.ctx == nil {
				tc.ctx = t.Context()
			}
			req := newPost(tc.ctx, stubURL, body)
			req.Header = tc.header
			_, err := tc.transport.RoundTrip(req)
			assert.ErrorIs(t, err, idemclient.ErrFailed)
			assert.ErrorContains(t, err, want)
			assert.Empty(t, s.keys)
			assert.Equal(t, 1, body.closes)
		})
	}
}

func TestWhatIsRetriedAndWhatItMeans(t *testing.T) {
	failed, maybe := idemclient.ErrFailed, idemclient.ErrMayHaveHappened
	for name, tc := range map[string]struct {
		status        int
		header, value string
		attempts      int
		want          error
	}{
		"success":          {201, "X-Should-Retry", "true", 1, nil},
		"bad request":      {400, "", "", 1, failed},
		"timeout":          {408, "", "", 5, maybe},
		"conflict":         {409, "", "", 5, maybe},
		"rate limit":       {429, "", "", 5, failed},
		"server error":     {500, "", "", 5, maybe},
		"not implemented":  {501, "", "", 1, maybe},
		"told to":          {400, "X-Should-Retry", "true", 5, failed},
		"told not to":      {503, "X-Should-Retry", "false", 1, maybe},
		"told by Stripe":   {503, "Stripe-Should-Retry", "false", 1, maybe},
		"replayed":         {500, "Idempotent-Replayed", "true", 1, maybe},
		"a newer code":     {400, "Idempotency-Error", "novel", 1, maybe},
		"past the cap":     {429, "Retry-After", "61", 1, failed},
		"past any integer": {429, "Retry-After", "99999999999999999999999", 1, failed},
		"a far date":       {429, "Retry-After", "Fri, 31 Dec 9999 23:59:59 GMT", 1, failed},
	} {
		t.Run(name, func(t *testing.T) {
			s := &stub{status: tc.status, header: http.Header{tc.header: {tc.value}}}
			resp, err := (&idemclient.Transport{Base: s, Backoff: 1}).RoundTrip(newPost(t.Context(), stubURL, nil))
			assert.ErrorIs(t, idemclient.Check(resp, err), tc.want)
			assert.Len(t, s.keys, tc.attempts)
			assert.Equal(t, "answer", read(t, resp))
		})
	}
}

func TestPausesDoubleUpToTheCeilingWithJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{status: 503}
		(&idemclient.Transport{Base: s, MaxAttempts: 100}).RoundTrip(newPost(t.Context(), stubURL, nil))
		require.Len(t, s.times, 100)
		most, distinct := 500*time.Millisecond, map[time.Duration]bool{}
		for i := range 99 {
			pause := s.times[i+1].Sub(s.times[i])
			assert.True(t, most/2 <= pause && pause <= most, "pause %d is %v", i, pause)
			most, distinct[pause] = min(2*most, 8*time.Second), true
		}
		assert.Greater(t, len(distinct), 50)
	})
}

func TestNoRetryComesBeforeRetryAfter(t *testing.T) {
	for name, tc := range map[string]struct {
		header http.Header
		least  time.Duration
	}{
		"seconds":           {http.Header{"Retry-After": {"60"}}, time.Minute},
		"a date":            {http.Header{"Retry-After": {"Sat, 01 Jan 2000 00:00:30 GMT"}}, 30 * time.Second},
		"by a slower clock": {http.Header{"Retry-After": {"Fri, 31 Dec 1999 00:00:20 GMT"}, "Date": {"Fri, 31 Dec 1999 00:00:00 GMT"}}, 20 * time.Second},
		"malformed":         {http.Header{"Retry-After": {"-3"}}, 250 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := &stub{status: 503, header: tc.header}
				(&idemclient.Transport{Base: s}).RoundTrip(newPost(t.Context(), stubURL, nil))
				earliest := s.times[0].Add(tc.least)
				assert.WithinRange(t, s.times[1], earliest, earliest.Add(250*time.Millisecond))
			})
		})
	}
}

func TestTheContextBoundsEveryWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := &idemclient.Transport{Base: &stub{status: 503, header: http.Header{"Retry-After": {"30"}}}}
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		resp, err := transport.RoundTrip(newPost(ctx, stubURL, nil))
		require.NoError(t, err, "a pause that would pass the deadline is not begun")
		assert.Equal(t, "answer", read(t, resp))
		assert.Zero(t, time.Since(start))

		stalled, _ := io.Pipe()
		_, err = transport.RoundTrip(newPost(ctx, stubURL, stalled))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorIs(t, err, idemclient.ErrFailed)

		ctx, cancel = context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err = transport.RoundTrip(newPost(ctx, stubURL, nil))
		assert.ErrorIs(t, err, context.Canceled)
		assert.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
		assert.Equal(t, 11*time.Second, time.Since(start))
	})
}

func TestAttemptTimeoutEndsAnAttemptButNotTheReadingOfABody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var last context.Context
		hangs := 3
		client := &http.Client{Transport: &idemclient.Transport{AttemptTimeout: time.Second, MaxAttempts: 2,
			Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
				last = r.Context()
				if hangs--; hangs >= 0 {
					<-last.Done()
					return nil, last.Err()
				}
				return &http.Response{StatusCode: 200}, nil
			})}}
		_, err := client.Post(stubURL, "", nil)
		assert.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.True(t, err.(interface{ Timeout() bool }).Timeout())

		resp, err := client.Post(stubURL, "", nil)
		require.NoError(t, err)
		time.Sleep(time.Hour)
		assert.NoError(t, last.Err())
		resp.Body.Close()
		assert.Error(t, last.Err())
	})
}

func TestWithoutEvidenceAWriteMayHaveHappened(t *testing.T) {
	_, another := (&idemclient.Transport{Backoff: -1}).RoundTrip(newPost(t.Context(), stubURL, nil))
	require.ErrorIs(t, another, idemclient.ErrFailed)
	for name, base := range map[string]roundTripFunc{
		"a base that does not trace": func(*http.Request) (*http.Response, error) { return nil, errors.New("connection refused") },
		"another write's failure":    func(*http.Request) (*http.Response, error) { return nil, another },
		"the client's own timeout": func(r *http.Request) (*http.Response, error) {
			time.Sleep(time.Hour)
			return nil, r.Context().Err()
		},
		"endless redirects": (&stub{status: 307, header: http.Header{"Location": {"/"}}}).RoundTrip,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := &http.Client{Transport: &idemclient.Transport{Base: base}, Timeout: time.Minute}
				err := idemclient.Check(client.Post(stubURL, "", nil))
				assert.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
				assert.NotErrorIs(t, err, idemclient.ErrFailed)
			})
		})
	}
	assert.ErrorIs(t, idemclient.Check(&http.Response{StatusCode: 400}, nil), idemclient.ErrMayHaveHappened)
	assert.ErrorIs(t, idemclient.Check(nil, nil), idemclient.ErrMayHaveHappened)
}

func read(t *testing.T, resp *http.Response) string {
	t.Helper()
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}
