package console

import (
	"bytes"
	"embed"
	"errors"
	"html/template"
	"log/slog"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

var (
	//go:embed static
	static embed.FS
	//go:embed pages
	pageFiles embed.FS
)

// A frame is what surrounds every page.
type frame struct {
	Title, Section     string
	Query, User        string
	JSON               string // the address of the page's
	SignedIn, ReadOnly bool
	Refresh            bool
	Warnings           []string
}

// render parses its page each time, so that no other command of idem pays for that at its start.
// The parts are the other files whose templates the page uses.
func render[T any](v *visit, status int, name string, content T, parts ...string) error {
	files := []string{"pages/frame.html", "pages/" + name + ".html"}
	for _, part := range parts {
		files = append(files, "pages/"+part+".html")
	}
	t, err := template.New("frame.html").Funcs(words).ParseFS(pageFiles, files...)
	if err != nil {
		return err
	}
	var page bytes.Buffer
	if err := t.Execute(&page, struct {
		frame
		Content T
	}{v.frame, content}); err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(status)
	_, _ = page.WriteTo(v.w) // the reader has gone
	return nil
}

func (v *visit) wantsJSON() bool { return v.URL.Query().Has("json") }

// offerJSON links the page to its JSON.
func (v *visit) offerJSON() { v.JSON = v.linkWith("json", "1") }

func (v *visit) linkWith(name, value string) string {
	query := v.URL.Query()
	query.Set(name, value)
	return (&url.URL{Path: v.URL.Path, RawQuery: query.Encode()}).String()
}

// sendJSON sends an answer as --json prints it, or returns the error that came in its place.
func sendJSON[T any](v *visit, answer T, err error) error {
	if err == nil {
		v.w.Header().Set("Content-Type", "application/json")
		_ = printable.JSON(v.w, answer) // the reader has gone
	}
	return err
}

func statusOf(err error) int {
	if r, ok := errors.AsType[refusal](err); ok {
		return r.status
	}
	if errors.Is(err, operator.ErrInvalid) {
		return http.StatusBadRequest
	}
	if errors.Is(err, idempotency.ErrNotResolvable) || errors.Is(err, idempotency.ErrNotFound) {
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}

func (c *Console) fail(v *visit, err error) {
	status, text := statusOf(err), c.sentence(err.Error())
	if status == http.StatusInternalServerError && v.Context().Err() == nil {
		c.cfg.Backend.Logger.LogAttrs(v.Context(), slog.LevelWarn, "a page failed", slog.String("path", v.URL.Path), slog.String("error", text))
	}
	if v.wantsJSON() {
		v.w.Header().Set("Content-Type", "application/json")
		v.w.WriteHeader(status)
		_ = printable.JSON(v.w, map[string]string{"error": text}) // the reader has gone
		return
	}
	if v.Title, v.JSON = http.StatusText(status), ""; status == http.StatusInternalServerError {
		v.Title = "This page cannot be shown"
	}
	if render(v, status, "error", text) != nil {
		http.Error(v.w, text, status)
	}
}

// sentence makes a message fit for a page. A driver's may quote a password.
func (c *Console) sentence(message string) string {
	message = backend.Scrub(message, []string{c.cfg.Backend.Store, c.cfg.Backend.Journal, c.cfg.Backend.SealKeysFile})
	message = strings.ReplaceAll(strings.TrimPrefix(message, "idempotency: "), "\n", ". ")
	first, size := utf8.DecodeRuneInString(message)
	return string(unicode.ToUpper(first)) + strings.TrimSuffix(message[size:], ".") + "."
}

const pageSize = 25

// A paged is one page of a list.
type paged[T any] struct {
	Items              []T
	First, Last, Total int // from 1
	Previous, Next     string
}

// paginate takes the page's number from a parameter, which also names the list's
// anchor. Past the end it gives the last page, as a list shrinks while it is worked on.
func paginate[T any](v *visit, param string, items []T) paged[T] {
	last := max((len(items)+pageSize-1)/pageSize, 1)
	n, _ := strconv.Atoi(v.URL.Query().Get(param))
	n = min(max(n, 1), last)
	p := paged[T]{First: (n-1)*pageSize + 1, Last: min(n*pageSize, len(items)), Total: len(items)}
	p.Items = items[p.First-1 : p.Last]
	if n > 1 {
		p.Previous = v.linkWith(param, strconv.Itoa(n-1)) + "#" + param
	}
	if n < last {
		p.Next = v.linkWith(param, strconv.Itoa(n+1)) + "#" + param
	}
	return p
}
