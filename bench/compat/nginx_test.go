//go:build unix

package compat_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const nginxConfig = `daemon off; master_process off; pid nginx.pid; events {}
http {
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	access_log off;
	server {
		listen %s;
		location / {
			proxy_pass http://%s;
			proxy_set_header Host $host;
			proxy_set_header X-Real-IP $remote_addr;
			proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
			proxy_set_header X-Forwarded-Proto $scheme;
			proxy_set_header X-Forwarded-Host $host;
			proxy_set_header X-Forwarded-Port $server_port;
			proxy_set_header X-Request-ID $request_id;
		}
	}
}`

// startNginx returns the address of an nginx in front of upstream.
func startNginx(t *testing.T, upstream string) string {
	program := testenv.Program(t, "nginx", "apt-get install nginx-light, and put /usr/sbin on PATH")
	dir, addr := t.TempDir(), fmt.Sprint("127.0.0.1:", testenv.FreePort(t))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, addr, upstream), 0o600))
	testenv.StartProcess(t, exec.Command(program, "-p", dir, "-c", "nginx.conf", "-e", "error.log"))
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return addr
}

// The route has no Scope, so whatever an SDK or nginx changes between attempts must not count as another caller.
func TestRealSDKsGetTheirReplayThroughNginx(t *testing.T) {
	inNode := func(sdk string) func(*testing.T, *lossyAPI) string {
		return func(t *testing.T, api *lossyAPI) string {
			node := testenv.Program(t, "node", "apt-get install nodejs npm")
			testenv.File(t, "testdata/node/node_modules", "npm ci --prefix bench/compat/testdata/node")
			var stderr strings.Builder
			cmd := exec.CommandContext(t.Context(), node, "testdata/node/create.mjs", sdk, api.url)
			cmd.Env, cmd.Stderr = []string{"HOME=" + t.TempDir()}, &stderr // so that no key, proxy or other address is inherited
			out, err := cmd.Output()
			require.NoError(t, err, stderr.String())
			return strings.TrimSpace(string(out))
		}
	}
	for name, create := range map[string]func(*testing.T, *lossyAPI) string{
		"stripe-go": func(t *testing.T, api *lossyAPI) string {
			customer, err := api.stripeClient().V1Customers.Create(t.Context(), &stripe.CustomerCreateParams{Name: new("A")})
			require.NoError(t, err)
			return customer.ID + " " + customer.LastResponse.Header.Get("Idempotent-Replayed")
		},
		"Stripe for Node": inNode("stripe"),
		"OpenAI for Node": inNode("openai"),
	} {
		t.Run(name, func(t *testing.T) {
			api := newAPI(t, newGuard(t))
			api.loseFirstReplyFrom(t, startNginx(t, api.addr))
			assert.Equal(t, "cus_1 true", create(t, api))
			assert.EqualValues(t, 2, api.requests.Load())
			assert.EqualValues(t, 1, api.effects.Load())
		})
	}
}
