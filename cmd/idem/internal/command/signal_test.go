//go:build unix

package command_test

import (
	"io"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func (c *call) diesOf(sig syscall.Signal) *call {
	c.t.Helper()
	c.status()
	require.Equal(c.t, sig, c.ProcessState.Sys().(syscall.WaitStatus).Signal(), "%v: %s", c.ProcessState, &c.stderr)
	return c
}

func TestAnInterruptEndsIdemOnceTheRecordIsWritten(t *testing.T) {
	u := newUser(t)
	c := u.pay("trap 'echo caught; exit 4' INT; "+hold, "--no-effect-exit", "4").start()
	u.awaitHold()
	require.NoError(t, c.Process.Signal(syscall.SIGINT))
	c.diesOf(syscall.SIGINT).prints("caught\n").says("the outcome is unknown")
	u.pay(effect, "--wait", "0").exits(70)
}

func TestCtrlCStopsALoop(t *testing.T) {
	bash := testenv.Program(t, "bash", "install bash") // which goes on if its child only exits
	u := newUser(t)
	u.write("job", effect+"[ ! -e held ] || exit; "+hold)
	c := u.program(bash, "-c", "for n in 1 2; do idem run --name pay --field n=$n -- sh job; done").start()
	u.awaitHold()
	require.NoError(t, syscall.Kill(-c.Process.Pid, syscall.SIGINT))
	c.diesOf(syscall.SIGINT)
	u.hasEffects(1)
}

func TestUnderATerminalEachInterruptArrivesOnce(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("script has other flags here")
	}
	script := testenv.Program(t, "script", "install util-linux")
	u := newUser(t)
	u.write("job", "trap 'echo x >>effects' INT; trap 'touch go' TERM; echo $PPID >pid; "+hold)
	c := u.program(script, "-qc", "exec idem run --name pay --key k -- sh job", "/dev/null")
	keyboard, err := c.StdinPipe()
	require.NoError(t, err)
	c.start()
	u.awaitHold()
	idem, err := strconv.Atoi(strings.TrimSpace(u.read("pid")))
	require.NoError(t, err)

	require.NoError(t, syscall.Kill(idem, syscall.SIGINT))
	u.until("the signal is passed on", func() bool { return u.read("effects") != "" })
	io.WriteString(keyboard, "\x03")
	u.until("Ctrl-C arrives", func() bool { return len(u.read("effects")) > len("x\n") })
	require.NoError(t, syscall.Kill(idem, syscall.SIGTERM)) // which is passed on after any second copy
	c.status()
	assert.Contains(t, c.stdout.String(), "the outcome is unknown")
	u.hasEffects(2)
}
