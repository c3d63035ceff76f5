// Package clients has the tests that run the TypeScript and Python packages.
package clients

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

var packed = flag.Bool("packed", false, "also pack the clients, install them outside the checkout and test them there, which takes minutes")

// A shell runs programs in one directory, with a state directory of its own.
type shell struct {
	t   testing.TB
	dir string
	env []string
}

func newShell(t testing.TB, dir string, env ...string) shell {
	own := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEM_") || strings.HasPrefix(v, "PYTHONPATH=") })
	return shell{t, dir, slices.Concat(own, []string{"XDG_STATE_HOME=" + t.TempDir(), "PYTHONDONTWRITEBYTECODE=1"}, env)}
}

// inCheckout runs the clients from their source.
func inCheckout(t testing.TB, dir string) shell {
	source, err := filepath.Abs("python")
	require.NoError(t, err)
	return newShell(t, dir, "IDEM_BIN="+testenv.BuildIdem(t), "PYTHONPATH="+source)
}

func (s shell) run(program string, args ...string) string {
	s.t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, s.env, &stderr
	out, err := cmd.Output()
	require.NoError(s.t, err, "%s %q\n%s\n%s", program, args, out, &stderr)
	return string(out) + stderr.String()
}

func node(t testing.TB) string { return testenv.Program(t, "node", "install Node.js 20 or later") }

// python returns the interpreter itself, as a version manager's wrapper would need its PATH.
func python(t testing.TB) string {
	found := testenv.Program(t, "python3", "install Python 3.10 or later")
	path := strings.TrimSpace(newShell(t, ".").run(found, "-c", "import sys; print(sys.executable if sys.version_info >= (3, 10) else '')"))
	if path == "" {
		t.Skip("python3 is older than 3.10")
	}
	return path
}

func (s shell) testTypeScript() {
	files, err := filepath.Glob(filepath.Join(s.dir, "test", "*.test.mjs"))
	require.NoError(s.t, err)
	args := []string{"--test", "--test-reporter=tap"}
	for _, f := range files {
		args = append(args, filepath.Join("test", filepath.Base(f)))
	}
	assert.Regexp(s.t, `(?m)^# pass [1-9]`, s.run(node(s.t), args...))
}

func (s shell) testPython(python string) {
	assert.Regexp(s.t, `Ran [1-9]\d* tests`, s.run(python, "-m", "unittest", "discover", "-s", "tests"))
}

func TestTypeScript(t *testing.T) { inCheckout(t, "typescript").testTypeScript() }

func TestPython(t *testing.T) { inCheckout(t, "python").testPython(python(t)) }

func TestARecordOfOneLanguageIsReplayedInTheOtherAndFoundByTheCommands(t *testing.T) {
	s := inCheckout(t, "typescript")
	inNode := func(order string) string {
		return s.run(node(t), "-e", `
const refund = new (require("idem-once").Idem)().once({ name: "refund", fields: ["order"] }, () => ({ by: "node", id: 2n ** 63n }));
refund({ cents: 500, order: process.argv[1], to: "Zoë" }).then((r) => console.log(r.by, String(r.id)));`, order)
	}
	inPython := func(order string) string {
		return s.run(python(t), "-c", `
import sys, idem_once
@idem_once.Idem().once(fields=["order"])
def refund(order, to, cents, note=None): return {"by": "python", "id": 2**63 + 1}
print(*refund(sys.argv[1], "Zoë", cents=500.0).values())`, order)
	}
	for _, got := range []string{inNode("1"), inPython("1")} {
		assert.Equal(t, "node 9223372036854775808\n", got)
	}
	for _, got := range []string{inPython("2"), inNode("2")} {
		assert.Equal(t, "python 9223372036854775809\n", got)
	}
	assert.Contains(t, s.run(testenv.BuildIdem(t), "find", "--store", "mcp", "order=1"), "2 attempts")
}

func TestThePackagesWorkOutsideTheCheckoutWithoutGoOrANetwork(t *testing.T) {
	if !*packed {
		t.Skip("give -packed")
	}
	npm, packages := testenv.Program(t, "npm", "install npm"), t.TempDir()
	files := strings.Fields(newShell(t, ".").run("go", "run", "./pack", packages))
	tarball, wheel := files[0], files[1]

	programs := t.TempDir()
	require.NoError(t, os.Symlink(node(t), filepath.Join(programs, "node")))
	outside := func(t *testing.T, language, tests string) shell {
		s := newShell(t, t.TempDir(), "PATH="+programs, "npm_config_cache="+t.TempDir())
		require.NoError(t, os.CopyFS(filepath.Join(s.dir, tests), os.DirFS(filepath.Join(language, tests))))
		require.NoError(t, os.CopyFS(s.dir, os.DirFS(filepath.Join("..", "examples", language))))
		return s
	}
	t.Run("npm", func(t *testing.T) {
		s := outside(t, "typescript", "test")
		require.NoError(t, os.WriteFile(filepath.Join(s.dir, "package.json"), []byte("{}"), 0o600))
		s.run(npm, "install", "--offline", "--no-audit", "--no-fund", tarball)
		s.testTypeScript()
		assert.Contains(t, s.run(node(t), "refund.mjs"), "refund")
	})
	t.Run("wheel", func(t *testing.T) {
		s := outside(t, "python", "tests")
		s.run(python(t), "-m", "venv", "venv")
		python := filepath.Join(s.dir, "venv", "bin", "python")
		s.run(python, "-m", "pip", "install", "--no-index", wheel)
		s.testPython(python)
		assert.Contains(t, s.run(python, "refund.py"), "refund")
	})
}
