package fingerprint_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

// payment is 249 bytes long.
const payment = `{"customer":"cus_9s6XKzkNRiz8i3","amount":12500,"currency":"usd","description":"Invoice 2041, annual plan",` +
	`"capture":true,"metadata":{"order_id":"ord_77120","channel":"web"},"items":[{"sku":"plan-pro","quantity":1,"price":125.5}],"note":"thank you"}`

// batch returns an array of payments of about the given size.
func batch(size int) string {
	return "[" + strings.Repeat(payment+",", size/(len(payment)+1)-1) + payment + "]"
}

func run(b *testing.B, name string, r request) {
	header, body := r.header(), []byte(r.body)
	if r.encoding == "" {
		delete(header, "Content-Encoding")
	}
	b.Run(name, func(b *testing.B) {
		b.ReportAllocs()
		b.SetBytes(int64(len(body)))
		for b.Loop() {
			fingerprint.Request(r.query, header, body, 16<<20)
		}
	})
}

func BenchmarkRequest(b *testing.B) {
	for _, doc := range []string{payment, batch(16 << 10)} {
		run(b, fmt.Sprint("json/", len(doc)), request{label: jsonType, body: doc})
		b.Run(fmt.Sprint("raw/", len(doc)), func(b *testing.B) {
			body := []byte(doc)
			b.ReportAllocs()
			for b.Loop() {
				fingerprint.Raw("", body)
			}
		})
	}
	run(b, "form", request{label: formType, body: "customer=cus_9s6XKzkNRiz8i3&amount=12500&currency=usd&metadata%5Border%5D=77120"})
	run(b, "gzip", request{label: jsonType, encoding: "gzip", body: zip(batch(16<<10), 1)})
	run(b, "multipart", parts(uploadType, "boundary", fieldA+"1", fileF+batch(16<<10)))
}

// BenchmarkGrowth shows the rate of awkward documents at one size and at ten
// times that size.
func BenchmarkGrowth(b *testing.B) {
	for _, shape := range []struct {
		name string
		doc  func(n int) string
	}{
		{"nesting", func(n int) string {
			return strings.Repeat(`{"z":0,"a":`, n) + `"` + strings.Repeat("x", 100*n) + `"` + strings.Repeat("}", n)
		}},
		{"members", func(n int) string { return wide(10*n, `"a":1`) }},
		{"alike", func(n int) string { return wide(10*n, `"a":1,"A":2,"`+strings.Repeat("m", 100*n)+`":3`) }},
		{"digits", func(n int) string { return "1" + strings.Repeat("0", 100*n) }},
		{"exponent", func(n int) string { return "10e" + strings.Repeat("9", 100*n) }},
	} {
		for _, n := range []int{100, 1000} {
			run(b, fmt.Sprint(shape.name, "/", n), request{label: jsonType, body: shape.doc(n)})
		}
	}
}
