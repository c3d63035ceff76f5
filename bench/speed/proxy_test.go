package speed_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// serveBareProxy is a ReverseProxy that keeps its connections and its buffers.
func serveBareProxy(upstream string) error {
	target, err := url.Parse(upstream)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("http://%s\n", listener.Addr())
	return http.Serve(listener, &httputil.ReverseProxy{
		Rewrite:    func(pr *httputil.ProxyRequest) { pr.SetURL(target); pr.SetXForwarded() },
		Transport:  &http.Transport{MaxIdleConnsPerHost: 256, DisableCompression: true},
		BufferPool: &buffers{sync.Pool{New: func() any { return new([32 << 10]byte) }}},
	})
}

type buffers struct{ pool sync.Pool }

func (b *buffers) Get() []byte  { return b.pool.Get().(*[32 << 10]byte)[:] }
func (b *buffers) Put(p []byte) { b.pool.Put((*[32 << 10]byte)(p)) }

func BenchmarkProxy(b *testing.B) {
	backend := httptest.NewServer(bare)
	defer backend.Close()
	idem := testenv.StartIdem(b, b.TempDir(), "proxy", "--upstream", backend.URL, "--store", "memory", "--journal", "off")

	cmd := exec.Command(os.Args[0], "bare-proxy", backend.URL)
	out, err := cmd.StdoutPipe()
	must(err)
	testenv.StartProcess(b, cmd)
	plain, err := bufio.NewReader(out).ReadString('\n')
	must(err)

	ours, floor := to(b, idem.URL), to(b, strings.TrimSpace(plain))
	rounds(b, func(note func(string, float64)) {
		keys := newKeys(5_000)
		compare(note, "first", rate(64, ours, keys), rate(64, floor, keys))
	})
}

// to sends requests to a proxy, over connections that it keeps.
func to(b *testing.B, url string) func() sender {
	transport := &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	b.Cleanup(transport.CloseIdleConnections)
	return shared(func(key string) {
		req, err := http.NewRequest(http.MethodPost, url+"/v1/charges", bytes.NewReader(smallBody))
		must(err)
		req.Header = http.Header{"Content-Type": jsonType, "Idempotency-Key": {key}}
		resp, err := transport.RoundTrip(req)
		must(err)
		defer resp.Body.Close()
		if size, _ := io.Copy(io.Discard, resp.Body); resp.StatusCode != http.StatusCreated || size != int64(len(smallBody)) {
			must(fmt.Errorf("status %d with %d bytes", resp.StatusCode, size))
		}
	})
}

// BenchmarkProxyJournal has as its floor the same proxy with its journal off.
func BenchmarkProxyJournal(b *testing.B) {
	backend := httptest.NewServer(bare)
	defer backend.Close()
	run := func(b *testing.B, newStore func() string) {
		start := func(flags ...string) func() sender {
			args := append([]string{"proxy", "--upstream", backend.URL, "--store", newStore()}, flags...)
			return to(b, testenv.StartIdem(b, b.TempDir(), args...).URL)
		}
		on, off := start(), start("--journal", "off")
		for _, c := range []struct{ goroutines, keys int }{{1, 100}, {64, 1_500}} {
			b.Run(fmt.Sprint("goroutines=", c.goroutines), func(b *testing.B) {
				rounds(b, func(note func(string, float64)) {
					keys := newKeys(c.keys)
					compare(note, "first", rate(c.goroutines, on, keys), rate(c.goroutines, off, keys))
				})
			})
		}
	}
	b.Run("sqlite", func(b *testing.B) { run(b, func() string { return "sqlite:idem.db" }) })
	b.Run("postgres", func(b *testing.B) {
		server := testenv.StartPostgres(b)
		run(b, func() string { return server.NewDatabase(b) })
	})
}
