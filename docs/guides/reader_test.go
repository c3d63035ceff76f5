//go:build unix

package guides_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A reader follows a guide from top to bottom, in a directory of its own. The test
// fails if it leaves out a block.
type reader struct {
	t      *testing.T
	blocks [][]string // of fenced, less those in a programming language
	dir    string
	env    []string
	swaps  []string // pairs of an address in the guide and the test's own
	proxy  string   // what stands for 127.0.0.1:8080
}

func follow(t *testing.T, page, upstream string) *reader {
	testenv.Program(t, "curl", "install curl")
	address := func() string { return fmt.Sprint("127.0.0.1:", testenv.FreePort(t)) }
	r := &reader{t: t, dir: t.TempDir(), proxy: address()}
	r.blocks = slices.DeleteFunc(fenced.FindAllStringSubmatch(read(t, page), -1), func(b []string) bool {
		return b[1] == "go" || b[1] == "ts" || b[1] == "python"
	})
	r.swaps = []string{"127.0.0.1:8080", r.proxy, "127.0.0.1:9090", address(), "http://127.0.0.1:9000", upstream}
	r.env = []string{
		"PATH=" + filepath.Dir(testenv.BuildIdem(t)) + ":" + os.Getenv("PATH"),
		"HOME=" + r.dir, "XDG_STATE_HOME=" + r.dir, "IDEM_LISTEN=" + r.proxy,
	}
	t.Cleanup(func() {
		if !t.Failed() && !t.Skipped() {
			assert.Empty(t, r.blocks, "%s has more", page)
		}
	})
	return r
}

func (r *reader) next(language string) string {
	require.NotEmpty(r.t, r.blocks)
	block := r.blocks[0]
	r.blocks = r.blocks[1:]
	require.Equal(r.t, language, block[1], block[2])
	return strings.NewReplacer(r.swaps...).Replace(block[2])
}

func (r *reader) shell(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = r.dir, r.env
	return cmd
}

func (r *reader) output(script string) string {
	out, err := r.shell(script).CombinedOutput()
	require.NoError(r.t, err, "%s\n%s", script, out)
	return string(out)
}

// run runs the next block, and returns what it prints.
func (r *reader) run() string { return r.output(r.next("sh")) }

// sees checks that the output has each line of the next block.
func (r *reader) sees(output string) {
	for line := range strings.Lines(r.next("text")) {
		assert.Contains(r.t, squeezed(output), squeezed(line))
	}
}

func (r *reader) write(name, text string) {
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o600))
}

// serve starts a script that ends in "idem proxy", and waits until that listens.
func (r *reader) serve(script string) (stop func()) {
	cmd := r.shell(strings.Replace(script, "idem proxy", "exec idem proxy", 1))
	cmd.Stderr = r.t.Output()
	process := testenv.StartProcess(r.t, cmd)
	require.Eventually(r.t, func() bool {
		conn, err := net.Dial("tcp", r.proxy)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return func() {
		require.NoError(r.t, process.Signal(syscall.SIGTERM))
		<-process.Exited()
		require.Zero(r.t, cmd.ProcessState.ExitCode())
	}
}
