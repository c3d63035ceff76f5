package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
)

// A shop has the URLs of two providers, which answer with {"id": "…"}:
//
//	POST payments      charges once for each Idempotency-Key; 402 is a decline
//	POST mail          sends as often as it is asked
//	GET  mail?order=N  finds that order's mail; 404 if there is none
type shop struct{ payments, mail string }

type charge struct {
	Card   string `json:"card"`
	Amount int64  `json:"amount"`
}

type message struct {
	To    string `json:"to"`
	Order int64  `json:"order"`
}

// The transport tells a write that failed from one that may have happened, which
// a step takes as unknown. It must not retry, as that could send a mail twice.
var client = &http.Client{Transport: &idemclient.Transport{MaxAttempts: 1}}

func (s shop) chargeCard(ctx context.Context, c charge) (string, error) {
	key, _ := idempotency.DownstreamKey(ctx, "charge")
	id, status, err := call(idemclient.WithKey(ctx, key), http.MethodPost, s.payments, c)
	if status == http.StatusPaymentRequired {
		return "", errDeclined
	}
	return id, err
}

func (s shop) sendMail(ctx context.Context, m message) (string, error) {
	id, _, err := call(ctx, http.MethodPost, s.mail, m)
	if errors.Is(err, idemclient.ErrFailed) {
		idempotency.Declare(ctx, idempotency.EffectNone) // so the retry runs the step again
		return "", err
	}
	return id, err
}

func (s shop) findMail(ctx context.Context, m message) (string, error) {
	id, status, err := call(ctx, http.MethodGet, fmt.Sprint(s.mail, "?order=", m.Order), nil)
	if status == http.StatusNotFound {
		return "", idempotency.ErrDidNotHappen
	}
	return id, err
}

// findLostMail is findMail for the watcher, which has the step's labels in place
// of its parameters, and takes its result as JSON.
func (s shop) findLostMail(ctx context.Context, u idempotency.Unsettled) (*idempotency.Response, error) {
	order, err := strconv.ParseInt(u.Fields["order"], 10, 64)
	if err != nil {
		return nil, err
	}
	id, err := s.findMail(ctx, message{Order: order})
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(id)
	return &idempotency.Response{Status: http.StatusOK, Body: body}, err
}

func call(ctx context.Context, method, url string, params any) (id string, status int, err error) {
	var body bytes.Buffer
	if params != nil {
		if err := json.NewEncoder(&body).Encode(params); err != nil {
			return "", 0, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, url, &body)
	if err != nil {
		return "", 0, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return "", 0, idemclient.Check(nil, err)
	}
	defer resp.Body.Close()
	if err := idemclient.Check(resp, nil); err != nil {
		return "", resp.StatusCode, err
	}
	var created struct{ ID string }
	if err := json.NewDecoder(resp.Body).Decode(&created); err != nil {
		return "", resp.StatusCode, fmt.Errorf("%w: reading the answer: %w", idemclient.ErrMayHaveHappened, err)
	}
	return created.ID, resp.StatusCode, nil
}
