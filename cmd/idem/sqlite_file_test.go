//go:build unix

package main_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestAProxyWhoseSQLiteFileIsDeletedRunsNothingAndIsNotReady(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--admin", "127.0.0.1:0")
	ready := regexp.MustCompile(`admin=(\S+)`).FindStringSubmatch(idem.Log())[1] + "/readyz"
	require.Regexp(t, "^200", callProxy("GET", ready, ""))
	require.NoError(t, os.Remove(filepath.Join(dir, "idem.db")))

	assert.Regexp(t, "^503", payKeyed(idem, "A-7", ""))
	assert.Zero(t, b.count("A-7"))
	assert.Regexp(t, "^503", callProxy("GET", ready, ""))
	soon(t, func() bool { return strings.Contains(idem.Log(), "idem.db was deleted") })
}
