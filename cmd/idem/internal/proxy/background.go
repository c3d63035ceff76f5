package proxy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
)

// LookUps are as [idempotency.WatchConfig.Reconcile].
type LookUps = map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error)

// BackgroundLookUps returns the look-ups that need no retry.
func (p *Proxy) BackgroundLookUps() LookUps {
	lookUps := LookUps{}
	for _, rt := range p.router.routes {
		if !rt.LooksUpInBackground() {
			continue
		}
		// Only our router knows which route a path took, so one pattern takes them all.
		lookUps["/"] = p.lookUpInBackground
		if name := rt.intentName(); name != "" && !strings.HasPrefix(name, "/") && !strings.Contains(name, " /") {
			lookUps[name] = p.lookUpInBackground
		}
	}
	return lookUps
}

func (rt *route) intentName() string {
	if rt.Intent == nil {
		return ""
	}
	return rt.Intent.Name
}

func (p *Proxy) lookUpInBackground(ctx context.Context, u idempotency.Unsettled) (*idempotency.Response, error) {
	rt := p.backgroundRoute(u)
	if rt == nil {
		return nil, errors.New("it is not a record of this proxy's routes with a background look-up")
	}
	values, needed := map[string]string{}, rt.Reconcile.Fields()
	maps.Copy(values, u.Fields)
	var intentHeaders []string
	if rt.Intent != nil {
		intentHeaders = rt.Intent.Headers
	}
	for _, name := range intentHeaders {
		values[name] = u.Fields[http.CanonicalHeaderKey(name)]
	}
	for _, name := range slices.Concat(needed, intentHeaders) {
		if values[name] == "" {
			return nil, fmt.Errorf("the attempt's journal entry has no %q", name)
		}
	}
	q, err := rt.questionFor(values, "")
	if err != nil {
		return nil, err
	}
	if rt.takesWholeRequest() {
		q.omitted = append(q.omitted, "the whole request") // of which the journal has only the labels
	}
	header, err := rt.Reconcile.Headers(p.Getenv)
	if err != nil {
		return nil, err
	}
	for _, name := range intentHeaders {
		if header.Get(name) == "" {
			header.Set(name, values[name])
		}
	}
	return p.ask(rt, (&http.Request{Header: header, Host: rt.Pattern.Host}).WithContext(ctx), q)
}

// backgroundRoute returns the route whose look-up a retry would ask, if the watcher may ask it.
func (p *Proxy) backgroundRoute(u idempotency.Unsettled) *route {
	// A record of an older format has no API, so only a name in its scope shows that it is ours.
	if u.Front != "http" || u.Work.API != p.api() && p.Config.ProxyName == "" {
		return nil
	}
	method, path, _ := strings.Cut(u.Operation, " ")
	target, notAPath := url.ParseRequestURI(path)
	for _, rt := range p.router.routes {
		write := &http.Request{Method: method, URL: target, Host: rt.Pattern.Host}
		// The scope has the proxy's name and the route's host in it.
		if !rt.LooksUpInBackground() || !u.InScope(rt.guardRoute().Scope(write)) {
			continue
		}
		if name := rt.intentName(); name != "" {
			if name == u.Operation {
				return rt
			}
		} else if notAPath == nil {
			if taken, _ := p.router.find(write); taken == rt {
				return rt
			}
		}
	}
	return nil
}
