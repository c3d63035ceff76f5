//go:build unix

package command_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	effect = "echo x >>effects; "
	// hold lasts until the test creates "go", or its directory is removed.
	hold = `touch held; while [ -e held ] && [ ! -e go ]; do sleep 0.05; done; `
)

// A user has a directory, which also holds their state, and idem on their path.
type user struct {
	t   *testing.T
	dir string
	env []string
}

func newUser(t *testing.T) *user {
	t.Parallel()
	dir := t.TempDir()
	return &user{t, dir, []string{"XDG_STATE_HOME=" + dir, "HOME=" + os.Getenv("HOME"),
		"PATH=" + filepath.Dir(testenv.BuildIdem(t)) + ":" + os.Getenv("PATH")}}
}

// A call is a program that runs without a terminal.
type call struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr bytes.Buffer
}

func (u *user) program(name string, args ...string) *call {
	c := &call{Cmd: exec.CommandContext(u.t.Context(), name, args...), t: u.t}
	c.Dir, c.Env, c.Stdout, c.Stderr = u.dir, u.env, &c.stdout, &c.stderr
	c.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return c
}

func (u *user) idem(args ...string) *call { return u.program(testenv.BuildIdem(u.t), args...) }

// pay guards a script under one intent.
func (u *user) pay(script string, flags ...string) *call {
	return u.idem(append(append([]string{"run", "--name", "pay", "--field", "invoice=A-7"}, flags...), "--", "sh", "-c", script)...)
}

func (c *call) start() *call {
	require.NoError(c.t, c.Start())
	return c
}

func (c *call) status() int {
	if c.Process == nil {
		c.start()
	}
	c.Wait()
	return c.ProcessState.ExitCode()
}

func (c *call) exits(status int) *call {
	c.t.Helper()
	require.Equal(c.t, status, c.status(), "%q: %.2000s", c.Args, &c.stderr)
	return c
}

func (c *call) prints(stdout string) *call {
	c.t.Helper()
	require.Equal(c.t, stdout, c.stdout.String())
	return c
}

func (c *call) says(text string) *call {
	c.t.Helper()
	require.Contains(c.t, c.stderr.String(), text)
	return c
}

func (c *call) id() string { return regexp.MustCompile(`[0-9a-f]{32}`).FindString(c.stderr.String()) }

func (u *user) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(u.dir, name))
	return string(text)
}

func (u *user) write(name, text string) {
	require.NoError(u.t, os.WriteFile(filepath.Join(u.dir, name), []byte(text), 0o600))
}

func (u *user) hasEffects(n int) {
	u.t.Helper()
	require.Equal(u.t, n, strings.Count(u.read("effects"), "\n"))
}

func (u *user) until(what string, ok func() bool) {
	u.t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(20 * time.Millisecond) {
		require.True(u.t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}

func (u *user) awaitHold() {
	u.until("the command holds", func() bool {
		_, err := os.Stat(filepath.Join(u.dir, "held"))
		return err == nil
	})
}
