package fingerprint_test

import (
	"bytes"
	"compress/gzip"
	"encoding/hex"
	"math"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

const (
	jsonType   = "application/json"
	formType   = "application/x-www-form-urlencoded"
	uploadType = "multipart/form-data"

	fieldA = "Content-Disposition: form-data; name=\"a\"\r\n\r\n"
	fieldB = "Content-Disposition: form-data; name=\"b\"\r\n\r\n"
	fileF  = "Content-Disposition: form-data; name=\"f\"; filename=\"x.txt\"\r\n\r\n"
)

type request struct{ query, label, encoding, body string }

func (r request) header() http.Header {
	return http.Header{"Content-Type": {r.label}, "Content-Encoding": {r.encoding}}
}

func (r request) digest() [32]byte {
	digest, err := fingerprint.Request(r.query, r.header(), []byte(r.body), 1<<20)
	if err != nil {
		panic(err)
	}
	return digest
}

func parts(label, boundary string, list ...string) request {
	line := "--" + boundary
	return request{
		label: label + "; boundary=" + boundary,
		body:  line + "\r\n" + strings.Join(list, "\r\n"+line+"\r\n") + "\r\n" + line + "--\r\n",
	}
}

func zip(content string, level int) string {
	var b bytes.Buffer
	w, _ := gzip.NewWriterLevel(&b, level)
	w.Write([]byte(content))
	w.Close()
	return b.String()
}

func TestQueriesMatchRegardlessOfTheOrderOfDifferentNames(t *testing.T) {
	classes := [][]string{
		{"", "&"}, {"a=1&b=x+y", "b=x%20y&%61=1&"}, {"a=1&b=x%2By"}, {"a=1%26b=x+y"}, {"a=", "a"},
		{"a=1&a=2&b=3", "a=1&b=3&a=2"}, {"a=2&a=1&b=3"}, {"a=12"}, {"a1=2"}, {"a=1"}, {"A=1"},
		{"a=1&b=2;c=3"}, {"a=1&b=2;c=4"}, {"a=1&b=%zz"}, {"b=%zz&a=1"},
	}
	assertClasses(t, func(q string) [32]byte { return request{query: q}.digest() }, classes)
	assertClasses(t, func(q string) [32]byte { return request{label: formType, body: q}.digest() }, classes)
}

func TestTheLabelsSayHowToReadTheBody(t *testing.T) {
	const doc, again = `{"a":1,"b":2}`, ` {"b":2,"a":1}`
	zipped := zip(doc, gzip.BestSpeed)
	assertClasses(t, request.digest, [][]request{
		{{}, {label: jsonType}, {label: formType}},
		{
			{label: jsonType, body: doc}, {body: again}, {label: formType, body: "\ufeff" + again},
			{encoding: "identity", body: again}, {encoding: "gzip", body: zipped},
			{encoding: "identity, X-GZIP", body: zip(again, gzip.NoCompression)},
			{encoding: "gzip", body: zip(doc[:4], 1) + zip(doc[4:], 9)},
		},
		{{query: "a=1", body: doc}}, {{query: "a=2", body: doc}},
		{{label: "Application/JSON ; charset=utf-8", body: "1.0"}, {label: "application/x+json", body: "1"}},
		{{label: "text/plain", body: "1.0"}}, {{label: "text/plain", body: "1"}},
		{{body: "{\"a\":1}\n{\"b\":2}"}}, {{body: "{\"a\":1} {\"b\":2}"}},
		{{query: "a=1"}}, {{label: formType, body: "a=1"}, {label: formType + ";charset=UTF-8", body: "a=%31"}}, {{body: "a=1"}},
		{{query: ";b", body: "c"}}, {{query: ";", body: "bc"}},
		{{body: zipped}}, {{encoding: "br", body: zipped}}, {{encoding: "gzip, gzip", body: zipped}},
		{{encoding: "gzip", body: zipped[:len(zipped)-1]}}, {{encoding: "gzip", body: zipped + "x"}},
		{{encoding: "gzip", body: doc}}, {{encoding: "br", body: doc}}, {{encoding: "br", body: again}},
	})
}

func TestUploadsMatchRegardlessOfTheirBoundary(t *testing.T) {
	with := func(header string) request {
		return parts(uploadType, "x", fieldA+"1", header+"\r\n"+fileF+"data")
	}
	whole := parts(uploadType, "x", fieldA+"1")
	open := strings.TrimSuffix(whole.body, "--\r\n")
	assertClasses(t, request.digest, [][]request{
		{parts(uploadType, "x", fieldA+"1", fileF+"data"), parts(uploadType, "other", fileF+"data", fieldA+"1")},
		{parts(uploadType, "x", fieldA+"1", fileF+"date")},
		{parts(uploadType, "x", fieldA+"1", strings.Replace(fileF, "x.txt", "y.txt", 1)+"data")},
		{with("Content-Type: text/csv"), with("content-type:text/csv")}, {with("Content-Type: text/html")},
		{with("Content-Transfer-Encoding: quoted-printable")},
		{parts(uploadType, "x", fieldA+"1", fieldA+"2")}, {parts(uploadType, "x", fieldA+"2", fieldA+"1")},
		{parts(uploadType, "x", fieldA+"1", "\r\n2")}, {parts(uploadType, "x", "\r\n2", fieldA+"1")},
		{parts("multipart/mixed", "x", fieldA+"1", fieldB+"2"), parts("multipart/mixed", "y", fieldA+"1", fieldB+"2")},
		{parts("multipart/mixed", "x", fieldB+"2", fieldA+"1")}, {parts("multipart/mixed; start=b", "x", fieldA+"1", fieldB+"2")},
		{whole}, {{label: whole.label, body: open}}, {{label: whole.label, body: open + "\r\nX-Cut: off\r\n"}},
		{{label: whole.label, body: whole.body + "more"}},
		{{label: uploadType + "; boundary=y", body: whole.body}}, {{label: uploadType, body: whole.body}},
	})
}

func TestUploadsHaveUpToTenThousandParts(t *testing.T) {
	for n, want := range map[int]bool{10_000: true, 10_001: false} {
		list := make([]string, n)
		for i := range list {
			list[i] = "\r\n1"
		}
		assert.Equal(t, want, parts(uploadType, "x", list...).digest() == parts(uploadType, "y", list...).digest(), n)
	}
}

func TestGzipInflatesUpToTheLimit(t *testing.T) {
	content := strings.Repeat("a", 100_000)
	header, body := request{encoding: "gzip"}.header(), []byte(zip(content, 1))
	for _, limit := range []int64{100_000, math.MaxInt64} {
		got, err := fingerprint.Inflate(header, body, limit)
		require.NoError(t, err)
		assert.Equal(t, content, string(got))
	}
	_, err := fingerprint.Request("", header, body, 99_999)
	assert.ErrorIs(t, err, fingerprint.ErrTooLarge)
	_, err = fingerprint.Inflate(header, body[:20], 100_000)
	assert.ErrorContains(t, err, "not valid gzip")
	_, err = fingerprint.Inflate(request{encoding: "br"}.header(), body, 100_000)
	assert.ErrorContains(t, err, "other than gzip")
}

// consumed returns the request after outer middleware has parsed it, with any
// file of more than four bytes on disk.
func consumed(t *testing.T, r request) *http.Request {
	t.Helper()
	req := httptest.NewRequest(http.MethodPost, "/?"+r.query, strings.NewReader(r.body))
	req.Header = r.header()
	if req.ParseMultipartForm(4) == nil {
		t.Cleanup(func() { req.MultipartForm.RemoveAll() })
	}
	return req
}

func TestConsumedFormsStillDiffer(t *testing.T) {
	digest := func(r request) [32]byte {
		req := consumed(t, r)
		digest, err := fingerprint.Form(req.URL.RawQuery, req.PostForm, req.MultipartForm)
		require.NoError(t, err)
		return digest
	}
	assertClasses(t, digest, [][]request{
		{{label: formType, body: "a=1"}}, {{label: formType, body: "a=2"}}, {{label: formType, query: "a=1"}},
		{parts(uploadType, "x", fieldA+"1")}, {parts(uploadType, "x", fieldA+"2")},
		{parts(uploadType, "x", fieldA+"1", fileF+"on disk"), parts(uploadType, "y", fileF+"on disk", fieldA+"1")},
		{parts(uploadType, "x", fieldA+"1", fileF+"on desk")},
		{parts(uploadType, "x", fileF+"1")}, {parts(uploadType, "x", fileF+"2")},
		{parts(uploadType, "x", "Content-Type: text/csv\r\n"+fileF+"1")},
	})
	for _, body := range []string{"", "b=2&a=1&b=1", "a"} {
		r := request{query: "q=1", label: formType, body: body}
		assert.Equal(t, r.digest(), digest(r), body)
	}
}

func TestAnUploadThatIsGoneIsAnError(t *testing.T) {
	req := consumed(t, parts(uploadType, "x", fileF+"on disk"))
	require.NoError(t, req.MultipartForm.RemoveAll())
	_, err := fingerprint.Form("", req.PostForm, req.MultipartForm)
	assert.ErrorContains(t, err, `uploaded as "f"`)
}

// Records hold these digests. If one changes, retries that cross an upgrade are
// refused as other requests.
func TestTheStoredFormatDoesNotChange(t *testing.T) {
	upload := parts(uploadType, "x", fileF+"data", fieldA+"1")
	req := consumed(t, upload)
	parsed, err := fingerprint.Form("", req.PostForm, req.MultipartForm)
	require.NoError(t, err)
	for want, got := range map[string][32]byte{
		"4fc0bdb51ffc8cfdcaaee067eb264b8a5c646176cf870be17c2e647fbb2cb7f4": request{}.digest(),
		"6f87524289ecaff033db57889257908ac6748295bd8ad2c90196397064f487df": digestOf(`{"sku":"p","n":2.50,"tags":[true,null]}`),
		"61656103dac45828290eefbe40c4d79c67d9d0952043e6b6c8273f3bb0cfce9d": digestOf(`[{"a":"` + strings.Repeat("x", 1018) + `"}]`),
		"595ce00bec13148a72554a72702d5a9393a3d27d650b8791e43daa681730bc1e": digestOf(`[{"a":"` + strings.Repeat("x", 1017) + `"}]`),
		"fb488411474e41eef2b52d3d4b66302ccf6e7403ef969de6825c3b0f022bda62": request{query: "q=1", label: formType, body: "b=2&a=1&b=3"}.digest(),
		"cd5e5b3ddc79c76efbde9602cb9d0f980ff792472ec2ba9d9442ab75127ede16": request{query: "a;b", body: "text"}.digest(),
		"d273da440ab18df4d0593d17f698e924e1430ac700acf3d41ee2f23d01579a8e": request{encoding: "br", body: "text"}.digest(),
		"cf1ae291477a4584947e3b2c3715a448af6822c3c5b7e59b575166a26c1a43a4": request{label: uploadType, body: "text"}.digest(),
		"ed28ce6e2ac08897cd24741acba58a7f58784875ea9bd1c9a6714494eef5304d": upload.digest(),
		"94ba7962dd8f5f8ef48d5888b6582563cc78abcf1c0854f07e4fa4db642ce43f": parsed,
		"5f1a429c12e275b077f1f73b936873f064488b52429806eb36935a9154c537b7": fingerprint.Raw("q=1", []byte("text")),
		"670fe41ed6f3f16f65f8298531464a6d44570bd6d42c694de8e4e7e9dce74a60": fingerprint.Endpoint(httptest.NewRequest(http.MethodPost, "/%61%2f", nil)),
		"054cfe65d420f1c2d924a57ca21e392dd645d96dbb68b650ee042801f6c24c27": fingerprint.Caller(&http.Request{Header: http.Header{"Authorization": {"Bearer t"}}}),
		"4b64fd4e4abed36147dec5f3f7bed3b63d2923e616cbd064fcf5ed56b88a4ca8": fingerprint.Caller(&http.Request{Header: http.Header{"Cookie": {"b=2; a=1"}}}),
	} {
		assert.Equal(t, want, hex.EncodeToString(got[:]))
	}
}

func FuzzRequest(f *testing.F) {
	upload := parts(uploadType, "x", fieldA+"1", fileF+"data")
	f.Add("", upload.label, "", upload.body)
	f.Add("a=1&b", formType, "", "b=%20&a=1")
	f.Add("a;b", jsonType, "gzip", zip(payment, 1))
	f.Fuzz(func(t *testing.T, query, label, encoding, body string) {
		digest := func(query string) ([32]byte, error) {
			return fingerprint.Request(query, request{label: label, encoding: encoding}.header(), []byte(body), 1<<16)
		}
		first, err := digest(query)
		if err != nil {
			require.ErrorIs(t, err, fingerprint.ErrTooLarge)
			return
		}
		other, _ := digest(query + "&x=1")
		require.NotEqual(t, first, other)
		if values, err := url.ParseQuery(query); err == nil {
			query = values.Encode()
		}
		again, _ := digest(query)
		require.Equal(t, first, again)
	})
}
