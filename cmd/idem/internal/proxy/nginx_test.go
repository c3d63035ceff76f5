//go:build unix

package proxy_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const nginxConfig = `daemon off; pid nginx.pid; worker_processes 2; events {}
http {
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	log_format keys $http_idempotency_key; access_log seen.log keys;
	server { listen %s; return 201 "paid"; }
}`

// BenchmarkNginxReloads counts what ten reloads do to the writes of eight callers.
// docs/performance.md has its figures. Run it with -benchtime 1x.
func BenchmarkNginxReloads(b *testing.B) {
	program := testenv.Program(b, "nginx", "apt-get install nginx-light, and put /usr/sbin on PATH")
	for _, newConnections := range []bool{false, true} {
		b.Run(fmt.Sprint("new-connections=", newConnections), func(b *testing.B) {
			dir, addr := b.TempDir(), fmt.Sprint("127.0.0.1:", testenv.FreePort(b))
			require.NoError(b, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, addr), 0o600))
			nginx := testenv.StartProcess(b, exec.Command(program, "-p", dir, "-c", "nginx.conf", "-e", "error.log"))
			stop := func() { nginx.Signal(syscall.SIGTERM); <-nginx.Exited() } // a kill would leave its workers
			defer stop()
			require.Eventually(b, func() bool {
				conn, err := net.Dial("tcp", addr)
				return err == nil && conn.Close() == nil
			}, 10*time.Second, 20*time.Millisecond)

			p := newProxyOn(b, newGuard(b), "http://"+addr, noRoutes, "", newConnections)
			var (
				callers sync.WaitGroup
				writes  atomic.Int64
				over    atomic.Bool
				failed  sync.Map // the code, by key
			)
			for range 8 {
				callers.Go(func() {
					for !over.Load() {
						key := fmt.Sprint("<", writes.Add(1), ">")
						r, w := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(`{"amount":1}`)), httptest.NewRecorder()
						r.Header.Set("Idempotency-Key", key)
						if p.ServeHTTP(w, r); w.Code != http.StatusCreated {
							failed.Store(key, w.Header().Get("Idempotency-Error"))
						}
						time.Sleep(time.Millisecond)
					}
				})
			}
			for range 10 {
				time.Sleep(time.Second)
				require.NoError(b, nginx.Signal(syscall.SIGHUP))
			}
			time.Sleep(time.Second)
			over.Store(true)
			callers.Wait()
			stop()

			seen, err := os.ReadFile(filepath.Join(dir, "seen.log"))
			require.NoError(b, err)
			counts := map[string]float64{"writes": float64(writes.Load()), "outcome_unknown": 0, "upstream_unreachable": 0, "failed_but_seen": 0}
			for key, code := range failed.Range {
				counts[code.(string)]++
				counts["failed_but_seen"] += float64(strings.Count(string(seen), key.(string)))
			}
			counts["seen"] = float64(strings.Count(string(seen), "<"))
			for unit, n := range counts {
				b.ReportMetric(n, unit)
			}
		})
	}
}
