//go:build unix

package main_test

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestProxyCutsAStalledUploadAtGrace(t *testing.T) {
	t.Parallel()
	idem := testenv.StartIdem(t, t.TempDir(), "proxy", "--upstream", newBank(t).URL, "--store", "memory", "--journal", "off", "--grace", "10ms")
	conn, err := net.Dial("tcp", strings.TrimPrefix(idem.URL, "http://"))
	require.NoError(t, err)
	defer conn.Close()
	io.WriteString(conn, "POST /v1/payments HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n{")
	answers := bufio.NewReader(conn)
	resp, err := http.ReadResponse(answers, nil)
	require.NoError(t, err)
	require.Equal(t, http.StatusContinue, resp.StatusCode)

	require.NoError(t, idem.Signal(syscall.SIGTERM))
	resp, err = http.ReadResponse(answers, nil)
	require.NoError(t, err)
	assert.Equal(t, "shutting_down", resp.Header.Get("Idempotency-Error"))
	assert.Zero(t, idem.ExitCode())
}
