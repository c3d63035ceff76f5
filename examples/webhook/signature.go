package main

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	maxEventBytes = 1 << 20
	tolerance     = 5 * time.Minute // of a delivery's timestamp, either way
)

func parseSecret(s string) ([]byte, error) {
	secret, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(s, "whsec_"))
	if err != nil || len(secret) < 24 {
		return nil, errors.New("want whsec_ and then at least 24 bytes in base64")
	}
	return secret, nil
}

// verified passes on only deliveries that are signed as Standard Webhooks are. It
// goes outside the guard, or anyone could use up an event's id or get its replay.
func verified(secret []byte, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxEventBytes))
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			http.Error(w, "the event is larger than 1 MiB", http.StatusRequestEntityTooLarge)
			return
		}
		if err != nil {
			http.Error(w, "the event could not be read", http.StatusBadRequest)
			return
		}
		if err := verify(secret, r.Header, body); err != nil {
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body)) // the guard reads it next
		next.ServeHTTP(w, r)
	})
}

func verify(secret []byte, h http.Header, body []byte) error {
	id, timestamp := h.Get("Webhook-Id"), h.Get("Webhook-Timestamp")
	// With a full stop in the id, one signed text could be split in two ways.
	if id == "" || strings.Contains(id, ".") {
		return errors.New("the header Webhook-Id is missing or contains a full stop")
	}
	seconds, err := strconv.ParseInt(timestamp, 10, 64)
	if err != nil || time.Since(time.Unix(seconds, 0)).Abs() > tolerance {
		return errors.New("the header Webhook-Timestamp is not a Unix time within 5 minutes of now")
	}
	want := []byte(sign(secret, id, timestamp, body))
	// A sender that is changing its secret signs with both.
	for signature := range strings.FieldsSeq(h.Get("Webhook-Signature")) {
		if hmac.Equal([]byte(signature), want) {
			return nil
		}
	}
	return errors.New("the header Webhook-Signature has no signature that matches")
}

func sign(secret []byte, id, timestamp string, body []byte) string {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte(id + "." + timestamp + "."))
	mac.Write(body)
	return "v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))
}
