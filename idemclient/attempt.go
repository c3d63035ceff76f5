package idemclient

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"
)

// Reading a response that is not wanted keeps its connection, which is worth
// only so much.
const (
	maxDrainBytes = 64 << 10
	maxDrainTime  = 250 * time.Millisecond
)

var errAttemptTimeout = fmt.Errorf("no response within AttemptTimeout: %w", context.DeadlineExceeded)

// An attempt is what came of one call to the base transport.
type attempt struct {
	resp *http.Response
	err  error

	// unanswered says that a copy of the request may have been sent, and got no
	// response. That can be so beside resp, since the base may re-send by itself.
	unanswered bool

	cancel context.CancelFunc
}

func (t *Transport) send(req *http.Request) attempt {
	// An error's type does not show whether the request left: "connection refused"
	// can come from the base's own second try. The trace does, if the base has one.
	var traced atomic.Bool
	var conns atomic.Int32
	ctx, cancel := context.WithCancel(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { traced.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { conns.Add(1) },
	}))
	inTime := func() bool { return true }
	if t.AttemptTimeout > 0 {
		inTime = time.AfterFunc(t.AttemptTimeout, cancel).Stop
	}

	out := req.WithContext(ctx)
	out.Header = req.Header.Clone()
	// With GetBody, net/http re-sends a keyed request by itself, past MaxAttempts
	// and without a pause. It still does so for one that has no body.
	out.GetBody = nil

	resp, err := t.base().RoundTrip(out)
	if !inTime() {
		if err == nil && resp.Body != nil {
			_ = resp.Body.Close()
		}
		err = errAttemptTimeout
	}
	if err != nil {
		cancel()
		return attempt{err: err, unanswered: !traced.Load() || conns.Load() > 0}
	}
	switch body := resp.Body.(type) {
	case nil: // http.Client accepts that from a stub
		resp.Body = cancelingBody{http.NoBody, cancel}
	case io.ReadWriteCloser: // after 101 Switching Protocols
		resp.Body = struct {
			io.Writer
			cancelingBody
		}{body, cancelingBody{body, cancel}}
	default:
		resp.Body = cancelingBody{body, cancel}
	}
	return attempt{resp: resp, unanswered: conns.Load() > 1, cancel: cancel}
}

// discard releases an attempt that is to be retried, and says how it ended.
func (a attempt) discard() error {
	if a.err != nil {
		return a.err
	}
	defer time.AfterFunc(maxDrainTime, a.cancel).Stop()
	_, _ = io.CopyN(io.Discard, a.resp.Body, maxDrainBytes)
	_ = a.resp.Body.Close()
	return statusError(a.resp)
}

// A cancelingBody keeps its attempt's context alive until it is closed.
type cancelingBody struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (b cancelingBody) Close() error {
	defer b.cancel()
	return b.ReadCloser.Close()
}
