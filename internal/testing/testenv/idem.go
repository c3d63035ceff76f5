package testenv

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

const module = "github.com/idempotency/idempotency"

// BuildIdem returns the path of the idem binary, which it builds once for each
// test process.
func BuildIdem(t testing.TB) string {
	t.Helper()
	path, err := buildIdem()
	if err != nil {
		t.Fatalf("build idem: %v", err)
	}
	return path
}

// startDir is taken before a test can leave the module with Chdir.
var startDir, _ = os.Getwd()

// The binary outlives every test, so no test can remove it. Each checkout has one
// place for it, which the next build replaces.
var buildIdem = sync.OnceValues(func() (string, error) {
	// Built there, it has its own module's requirements, not those of the test's.
	root, err := goCommand("list", "-m", "-f", "{{.Dir}}", module)
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = os.TempDir()
	}
	home := filepath.Join(cache, "idempotency-tests", fmt.Sprintf("%.8x", sha256.Sum256(root)))
	if err := os.MkdirAll(home, 0o700); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(home, "build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)

	name := "idem"
	if runtime.GOOS == "windows" {
		name += ".exe"
	}
	// Other test processes may be running the old one, so it is replaced in one step.
	path, fresh := filepath.Join(home, name), filepath.Join(scratch, name)
	_ = os.Link(path, fresh) // if that one is up to date, go build does not link again
	if _, err := goCommand("build", "-C", strings.TrimSpace(string(root)), "-buildvcs=false", "-o", fresh, "./cmd/idem"); err != nil {
		return "", err
	}
	return path, os.Rename(fresh, path)
})

func goCommand(args ...string) ([]byte, error) {
	cmd := exec.Command("go", args...)
	cmd.Dir = startDir
	out, err := cmd.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w\n%s", args[0], err, out)
	}
	return out, nil
}

// An Idem is a running idem that serves HTTP.
type Idem struct {
	*Process
	URL      string // such as http://127.0.0.1:40123
	AdminURL string // empty without --admin

	log lockedText
}

var listeningLine = regexp.MustCompile(`msg=listening url=(\S+)(?: admin=(\S+))?.*\n`)

// StartIdem runs idem in dir and waits until it listens. It takes a free port
// unless args have --listen, and sees none of the test's IDEM_ variables.
func StartIdem(t testing.TB, dir string, args ...string) *Idem {
	t.Helper()
	return StartIdemWithEnv(t, dir, nil, args...)
}

// StartIdemWithEnv is [StartIdem] with more variables, each as NAME=value.
func StartIdemWithEnv(t testing.TB, dir string, env []string, args ...string) *Idem {
	t.Helper()
	idem := new(Idem)
	cmd := exec.Command(BuildIdem(t), args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &idem.log, &idem.log
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEM_") })
	cmd.Env = slices.Concat(inherited, []string{"IDEM_LISTEN=127.0.0.1:0"}, env)
	idem.Process = StartProcess(t, cmd)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the log of idem:\n%s", idem.Log())
		}
	})
	waitUntil(t, "idem listens", func() bool {
		select {
		case <-idem.Exited():
			t.Fatal("idem has ended")
		default:
		}
		m := listeningLine.FindStringSubmatch(idem.Log())
		if m != nil {
			idem.URL, idem.AdminURL = m[1], m[2]
		}
		return m != nil
	})
	return idem
}

// Log returns all that the process has printed so far.
func (i *Idem) Log() string {
	i.log.mu.Lock()
	defer i.log.mu.Unlock()
	return i.log.text.String()
}

// ExitCode waits until the process has ended. It returns -1 if a signal ended it.
func (i *Idem) ExitCode() int {
	<-i.Exited()
	return i.cmd.ProcessState.ExitCode()
}

type lockedText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}
