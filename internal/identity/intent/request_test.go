package intent_test

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

const formType = "application/x-www-form-urlencoded"

// A sample is a request to build.
type sample struct {
	query, body, pathValue string
	header                 []string // names and values in turn
	parsed                 bool     // by outer middleware
}

func js(body string) sample   { return sample{body: body}.with("Content-Type", "application/json") }
func form(body string) sample { return sample{body: body}.with("Content-Type", formType) }

// parts takes names and contents in turn. A name that starts with @ is a file's.
func parts(pairs ...string) sample {
	var body bytes.Buffer
	w := multipart.NewWriter(&body)
	for i := 0; i < len(pairs); i += 2 {
		if name, isFile := strings.CutPrefix(pairs[i], "@"); isFile {
			file, _ := w.CreateFormFile(name, "upload.pdf")
			file.Write([]byte(pairs[i+1]))
		} else {
			w.WriteField(name, pairs[i+1])
		}
	}
	w.Close()
	return sample{body: body.String()}.with("Content-Type", w.FormDataContentType())
}

func (s sample) with(name, value string) sample {
	s.header = append(slices.Clip(s.header), name, value)
	return s
}
func (s sample) ask(query string) sample { s.query = query; return s }
func (s sample) at(value string) sample  { s.pathValue = value; return s }
func (s sample) consumed() sample        { s.parsed = true; return s }
func (s sample) edit(old, with string) sample {
	s.body = strings.Replace(s.body, old, with, 1)
	return s
}

func (s sample) gzipped() sample {
	var body bytes.Buffer
	z := gzip.NewWriter(&body)
	z.Write([]byte(s.body))
	z.Close()
	s.body = body.String()
	return s.with("Content-Encoding", "gzip")
}

func (s sample) request() (*http.Request, []byte) {
	r := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(s.body))
	r.URL.RawQuery = s.query
	for i := 0; i < len(s.header); i += 2 {
		r.Header.Add(s.header[i], s.header[i+1])
	}
	if s.pathValue != "" {
		r.Pattern = "POST /invoices/{invoice}/{$}"
		r.SetPathValue("invoice", s.pathValue)
	}
	if s.parsed {
		r.FormValue("")
		return r, nil
	}
	return r, []byte(s.body)
}

func (s sample) derive(spec intent.Spec) (intent.Identity, error) {
	r, body := s.request()
	return spec.Request(r, body, 1<<20)
}

func named(fields ...string) intent.Spec {
	return intent.Spec{Name: "pay", Fields: fields, Ignore: []string{"note", "meta.at", "items.note"}}
}

var (
	invoice = named("invoice")
	whole   = named()
	byTask  = intent.Spec{Headers: []string{"x-task", "Host"}}
)

// What the guard makes of a second request.
const replay, mismatch, run = "replay", "mismatch", "run"

func outcome(a, b intent.Identity) string {
	switch {
	case a.Key != b.Key:
		return run
	case a.Params != b.Params:
		return mismatch
	}
	return replay
}

func TestWhatASecondRequestGets(t *testing.T) {
	one := js(`{"invoice":42}`)
	for name, tt := range map[string]struct {
		spec          intent.Spec
		first, second sample
		want          string
	}{
		"another spelling":      {invoice, one, js(`{"\u0069nvoice": 4.20e1}`), replay},
		"a quoted number":       {invoice, one, js(`{"invoice":"42.0"}`), mismatch},
		"a quoted truth value":  {invoice, js(`{"invoice":true}`), js(`{"invoice":"true"}`), mismatch},
		"a leading zero":        {invoice, one, js(`{"invoice":"042"}`), run},
		"a space":               {invoice, one, js(`{"invoice":"42 "}`), run},
		"letter case":           {invoice, js(`{"invoice":"a"}`), js(`{"invoice":"A"}`), run},
		"large integers":        {invoice, js(`{"invoice":9007199254740993}`), js(`{"invoice":9007199254740992}`), run},
		"a large power":         {invoice, js(`{"invoice":1e999999999}`), js(`{"invoice":10e999999998}`), replay},
		"a power past the most": {invoice, js(`{"invoice":1e99999999999999999999}`), js(`{"invoice":1e99999999999999999998}`), mismatch},
		"an object's case":      {invoice, js(`{"invoice":{"n":1,"b":2}}`), js(`{"invoice":{"b":"2","N":1}}`), mismatch},
		"moved to a form":       {invoice, one, form("invoice=42"), mismatch},
		"moved to a part":       {invoice, one, parts("invoice", "42"), mismatch},
		"moved to the query":    {invoice, one, sample{query: "invoice=42"}, mismatch},
		"moved to the path":     {invoice, one, sample{pathValue: "42"}, mismatch},
		"agreeing places":       {invoice, one, one.ask("invoice=42.0").at("42"), mismatch},
		"gzip":                  {invoice, one, js(`{"invoice":42,"note":1}`).gzipped(), replay},
		"a BOM":                 {invoice, one, js("\ufeff" + one.body), replay},
		"curl -d":               {invoice, one, form(`{"invoice":42,"note":"100%; a&b"}`), replay},
		"no label":              {invoice, one, sample{body: one.body}, replay},
		"a cut emoji, ignored":  {invoice, one, js(`{"note":"\ud83d","invoice":42}`), replay},
		"an opaque body":        {invoice, sample{body: "[1] a"}.at("1"), sample{body: "[1] b"}.at("1"), mismatch},
		"ignored, nested":       {invoice, js(`{"invoice":1,"meta":{"at":1}}`), js(`{"invoice":1,"meta":{"at":2}}`), replay},
		"ignored only there":    {invoice, js(`{"invoice":1,"meta":{"note":1}}`), js(`{"invoice":1,"meta":{"note":2}}`), mismatch},
		"ignored in items":      {whole, js(`{"items":[{"n":1,"note":1},[{"note":1}]]}`), js(`{"items":[{"n":1},[{"note":2}]]}`), replay},
		"ignored in the query":  {invoice, one, one.ask("note=1&meta.at=2"), replay},
		"kept in the query":     {invoice, one, one.ask("notes=1"), mismatch},
		"ignored in a form":     {invoice, form("invoice=1&note=a"), form("items[0][note]=b&note[x]=c&invoice=1").gzipped(), replay},
		"a consumed form":       {invoice, form("invoice=1&note=a"), form("invoice=1&note=b").consumed(), replay},
		"ignored part":          {invoice, parts("invoice", "1", "@f", "x"), parts("@f", "x", "note", "b", "invoice", "1"), replay},
		"another upload":        {invoice, parts("invoice", "1", "@f", "x"), parts("invoice", "1", "@f", "y"), mismatch},
		"another file name":     {invoice, parts("invoice", "1", "@f", "x"), parts("invoice", "1", "@f", "x").edit(".pdf", ".txt"), mismatch},
		"consumed parts":        {invoice, parts("invoice", "1", "note", "a").consumed(), parts("invoice", "1", "@note", "b").consumed(), replay},
		"a named upload":        {invoice, parts("@invoice", "x"), parts("@invoice", "y"), run},
		"a consumed upload":     {invoice, parts("@invoice", "x"), parts("@invoice", "x").consumed(), mismatch},
		"a dotted name":         {named("a.b"), js(`{"a":{"b":1}}`), js(`{"a.b":1,"a":{}}`), mismatch},
		"brackets":              {named("a.b"), js(`{"a":{"b":1}}`), form("a[b]=1"), mismatch},
		"named in items":        {named("items.sku"), js(`{"items":[{"sku":1},{"sku":2}]}`), js(`{"items":[{"sku":1},{"sku":3}]}`), run},
		"whole: strict":         {whole, one, js(`{"invoice":"42"}`), run},
		"whole: by meaning":     {whole, js(`{"a":1,"b":2}`), js(`{"note":0,"b":2.0,"a":1}`).ask("note=1"), replay},
		"whole: the query":      {whole, one.ask("a=1"), one.ask("a=2"), run},
		"whole: a form":         {whole, form("a=1&b=2&note=x"), form("b=2&a=1"), replay},
		"whole: all ignored":    {whole, form("note=x"), sample{}, replay},
		"whole: parts":          {whole, parts("a", "1", "note", "x"), parts("a", "1"), replay},
		"whole: ignored's case": {whole, js(`{"Note":1}`), js(`{"Note":2}`), mismatch},
		"whole: a form's case":  {whole, form("a=1&Note=1"), form("a=1&Note=2"), mismatch},
		"whole: a path value":   {whole, js(`{}`).at("1"), js(`{}`).at("2"), run},
		"whole: same bytes":     {intent.Spec{}, js("{}\n{}"), js("{}\n{}"), replay},
		"whole: other bytes":    {intent.Spec{}, js("{}\n{}"), js("{}\n[]"), run},
		"the same task":         {byTask, one.with("X-Task", "1"), one.with("X-Task", "1").with("Other", "x"), replay},
		"another task":          {byTask, one.with("X-Task", "1"), one.with("X-Task", "1.0"), run},
	} {
		t.Run(name, func(t *testing.T) {
			first, err := tt.first.derive(tt.spec)
			require.NoError(t, err)
			second, err := tt.second.derive(tt.spec)
			require.NoError(t, err)
			assert.Equal(t, tt.want, outcome(first, second))
		})
	}
}

func TestUnclearRequestsAreRefusedByName(t *testing.T) {
	one, part, ab := js(`{"invoice":1}`), parts("invoice", "1"), named("a.b")
	for _, tt := range []struct {
		spec intent.Spec
		sample
		want string
	}{
		{invoice, sample{}, `the field "invoice" is missing`},
		{invoice, sample{body: `<pay><invoice>1</invoice></pay>`}, "because the body is neither JSON nor a form"},
		{invoice, form("```json\n{\"invoice\":1}\n```"), "looks like neither a form nor JSON"},
		{invoice, form(`<?xml version="1.0"?><invoice>1</invoice>`), "looks like neither a form nor JSON"},
		{invoice, js(`"{\"invoice\":1}"`), "encoded twice"},
		{invoice, form("note=<b>"), "is missing"},
		{invoice, form(`{"note":"&invoice=1&"}`), "is missing"},
		{invoice, js(`{"invoice":null}`).ask("invoice=1"), "is null"},
		{invoice, js(`{"invoice":" \t\u00a0"}`), "is empty"},
		{invoice, js(`{"invoice":[ ]}`), "is empty"},
		{invoice, js(`{"invoice":{}}`), "is empty"},
		{invoice, one.ask("invoice"), "is empty"},
		{invoice, one.at(" "), "is empty"},
		{invoice, parts("@invoice", ""), "is empty"},
		{invoice, js(`{"invoice":1,"invoice":1}`), "is given twice"},
		{invoice, js(`{"Invoice":2,"invoice":1}`), "is given twice"},
		{invoice, js(`{"invoice":[{"n":1,"N":2}]}`), "has a member that is given twice"},
		{invoice, form("invoice=1&invoice=1"), "is given twice"},
		{invoice, form("invoice=1&invoice[]=2"), "is given twice"},
		{invoice, parts("invoice", "1", "@invoice", "1").consumed(), "is given twice"},
		{invoice, js(`{"Invoice":1}`), `in another letter case, as "Invoice"`},
		{invoice, one.ask("INVOICE=1"), `in another letter case, as "INVOICE"`},
		{ab, js(`{"A":{"b":1}}`), `"a.b" is given in another letter case, as "A"`},
		{ab, js(`{"a":{"b":1},"a":null}`), "is given twice"},
		{ab, js(`{"A":{},"a":{"b":1}}`), "is given twice"},
		{ab, js(`{"a":{"b":1},"a.b":1}`), "is given twice"},
		{ab, js(`{"a":[{"b":1},{}]}`), "is missing from some items"},
		{ab, js(`{"a":"b"}`), "is missing"},
		{invoice, one.at("2"), "one value in the path and another in the body"},
		{invoice, form("invoice=1").ask("invoice=2").consumed(), "in the query and another in the form"},
		{invoice, form(`{"invoice":1,"note":"&invoice=2&"}`), "the body read as a form"},
		{invoice, js(`{"invoice":1}{"invoice":2}`), `"invoice" cannot be read, because the body is not valid JSON: more data`},
		{invoice, sample{body: `[{"invoice":2},]`, query: "invoice=1"}, "not valid JSON"},
		{invoice, js(strings.Repeat("[", 1<<20)), "nesting deeper than 1000"},
		{invoice, one.at("1").with("Content-Encoding", "br"), "other than gzip"},
		{invoice, one.with("Content-Encoding", "gzip"), "not valid gzip"},
		{invoice, one.with("Content-Type", formType), "more than one Content-Type"},
		{invoice, form("invoice=1&a=b;invoice=2"), "the form parses only in part"},
		{invoice, one.ask("a=%zz"), "the query parses only in part"},
		{invoice, part.edit("", "{\"invoice\":2}\r\n"), "more data after the value"},
		{invoice, part.edit("--\r\n", ""), "closing boundary"},
		{invoice, part.edit("Content-Disposition:", "Content-Disposition"), "does not parse at part 1"},
		{invoice, part.edit(`"invoice"`, `"invoice`), "no clear name for part 1"},
		{invoice, part.edit("\r\n\r\n", "\r\nContent-Transfer-Encoding: base64\r\n\r\n"), "Content-Transfer-Encoding"},
		{invoice, parts(make([]string, 2)...), "no clear name"},
		{invoice, parts(strings.Fields(strings.Repeat("a 1 ", 10_001))...), "more than 10000 parts"},
		{invoice, sample{body: "x"}.with("Content-Type", "multipart/form-data"), "no boundary"},
		{whole, js(`{"note":`), `"note" cannot be left out`},
		{byTask, one, "the header X-Task is missing"},
		{byTask, one.with("X-Task", " "), "the header X-Task is empty"},
		{byTask, one.with("X-Task", "1").with("X-Task", "1"), "the header X-Task is given twice"},
	} {
		t.Run(tt.want, func(t *testing.T) {
			id, err := tt.derive(tt.spec)
			var unclear *intent.Error
			require.ErrorAs(t, err, &unclear)
			assert.ErrorContains(t, err, tt.want)
			assert.NotEmpty(t, unclear.Field)
			assert.ErrorContains(t, err, unclear.Field)
			assert.Empty(t, id.Key)
		})
	}
}

func TestFieldsHaveFullTextButNoUploadsOrCredentials(t *testing.T) {
	long := strings.Repeat("x", 1000)
	spec := intent.Spec{
		Fields: []string{"invoice", "scan"}, Labels: []string{"shop", "absent", "twice", "X-Task"},
		Headers: []string{"x-task", "Cookie", "X-Api-Key", "Proxy-Authorization", "X-Auth-Token"},
	}
	s := parts("invoice", long, "@scan", "content").ask("shop=a%2Fb&twice=1&twice=2")
	for _, name := range spec.Headers {
		s = s.with(name, "v")
	}
	id, err := s.derive(spec)
	require.NoError(t, err)
	scan := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte("content")))
	assert.Equal(t, map[string]string{"invoice": long, "scan": scan, "shop": "a/b", "X-Task": "v"}, id.Fields)

	params := []byte(`{"a":"\u0041","n":1.50,"items":[{"sku":"x"},{},{"sku":2}],"null":null}`)
	assert.Equal(t, map[string]string{"a": "A", "n": "1.50", "items.sku": `["x",2]`},
		intent.JSONLabels([]string{"a", "n", "items.sku", "null"}, params))
}
