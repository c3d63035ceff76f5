//go:build unix

package command_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

var absent = []string{"--check", "exit 3", "--absent-exit", "3"}

func TestOutputIsLiveAndItsReaderMayLeave(t *testing.T) {
	u := newUser(t)
	c := u.pay("echo ready; read answer; echo $answer; head -c 200000 /dev/zero; " + effect)
	c.Stdout = nil
	in, err := c.StdinPipe()
	require.NoError(t, err)
	out, err := c.StdoutPipe()
	require.NoError(t, err)
	c.start()
	_, err = io.ReadFull(out, make([]byte, len("ready\n")))
	require.NoError(t, err)
	out.Close()
	io.WriteString(in, "yes\n")
	c.exits(0).says("could not be passed on")
	u.pay(effect).exits(0).prints("ready\nyes\n" + strings.Repeat("\x00", 200000))
	u.hasEffects(1)
}

func TestAStalledReaderDelaysNoSaveAndLosesNothing(t *testing.T) {
	u := newUser(t)
	out, sink, err := os.Pipe()
	require.NoError(t, err)
	defer out.Close()
	// The first part is more than the reader's pipe holds.
	c := u.pay("head -c 66000 /dev/zero; " + hold + "echo end")
	c.Stdout = sink
	c.start()
	sink.Close()
	u.awaitHold()
	u.write("go", "")
	want := strings.Repeat("\x00", 66000) + "end\n"
	u.pay(effect, "--wait", "1m").exits(0).prints(want)
	got, err := io.ReadAll(out)
	require.NoError(t, err)
	assert.Equal(t, want, string(got))
	c.exits(0)
}

func TestOutputPastTheLimitStillCountsAsRun(t *testing.T) {
	u := newUser(t)
	first := u.pay(effect+"head -c 4194305 /dev/zero; head -c 200000 /dev/zero >&2; echo last >&2; exit 7", "--key", "k").exits(7)
	assert.Equal(t, 4<<20+1, first.stdout.Len())
	again := u.pay(effect, "--key", "k").exits(7).prints("").says("was not kept").says("\x00last\n").says("last 64 KiB")
	assert.Less(t, again.stderr.Len(), 66<<10)
	u.hasEffects(1)
}

func TestAProcessLeftBehindNeitherHoldsUpNorDies(t *testing.T) {
	u := newUser(t)
	u.pay("(" + hold + effect + ") & echo started").exits(0).prints("started\n").says("left running")
	u.pay(effect).exits(0).prints("started\n")
	u.write("go", "")
	u.until("it has acted", func() bool { return u.read("effects") != "" })
	locks, _ := filepath.Glob(filepath.Join(u.dir, "idem", "*.lock"))
	assert.Empty(t, locks)
}

func TestSignalsReachTheCommand(t *testing.T) {
	for name, sig := range map[string]syscall.Signal{"TERM": syscall.SIGTERM, "QUIT": syscall.SIGQUIT} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			c := u.pay("ulimit -c 0; trap 'echo caught; exit 4' "+name+"; "+hold, "--no-effect-exit", "4").start()
			u.awaitHold()
			require.NoError(t, c.Process.Signal(sig))
			c.exits(70).prints("caught\n")
			u.pay(effect).exits(70)
		})
	}
}

func TestACleanExitWhenToldToStopIsNoSuccess(t *testing.T) {
	const script = "trap 'exit 0' TERM; " + hold + effect
	t.Run("by a signal", func(t *testing.T) {
		u := newUser(t)
		c := u.pay(script).start()
		u.awaitHold()
		require.NoError(t, c.Process.Signal(syscall.SIGTERM))
		c.exits(70).says("after a signal")
		u.pay(effect).exits(70)
		u.hasEffects(0)
	})
	t.Run("at the timeout", func(t *testing.T) {
		u := newUser(t)
		u.pay(script, "--timeout", "3s", "--settle", "1ms").exits(70).says("at --timeout")
		u.repeat(absent...)
		u.hasEffects(1)
	})
}

// repeat asks until the answer is no longer to try again.
func (u *user) repeat(flags ...string) {
	u.t.Helper()
	var c *call
	u.until("a repeat is answered", func() bool {
		c = u.pay(effect, append(flags, "--wait", "0")...)
		return c.status() != 75
	})
	c.exits(0)
}

func TestACommandThatIgnoresItsTimeoutIsKilled(t *testing.T) {
	u := newUser(t)
	u.pay("trap '' TERM; ("+hold+effect+"); :", "--timeout", "3s", "--settle", "1ms").exits(70).says("at --timeout")
	u.repeat(absent...) // which runs only once no process of the first is left
	u.hasEffects(1)
}

func TestAProcessOutsideTheGroupEndsWithACommandThatIsCutShort(t *testing.T) {
	if lists, _ := filepath.Glob("/proc/self/task/*/children"); lists == nil {
		t.Skip("this system does not list a process's children")
	}
	script := "(" + testenv.Program(t, "setsid", "install util-linux") + " sh -c '" + hold + effect + "'; :); :"
	for name, bySignal := range map[string]bool{"by a signal": true, "at the timeout": false} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			c := u.pay(script, "--timeout", "5s", "--settle", "1ms").start()
			if u.awaitHold(); bySignal {
				require.NoError(t, c.Process.Signal(syscall.SIGTERM))
			}
			c.exits(70)
			u.repeat(absent...) // which runs only once no process of the first is left
			u.hasEffects(1)
		})
	}
}

func TestACommandDiesWithItsIdem(t *testing.T) {
	u := newUser(t)
	c := u.pay("("+hold+effect+"); :", "--lease", "1s", "--timeout", "8s", "--settle", "1ms").start()
	u.awaitHold()
	u.pay(effect, "--wait", "0").status() // by now the first has told its keeper whom to kill
	require.NoError(t, c.Process.Kill())
	c.exits(-1)
	u.until("the outcome is unknown", func() bool { return u.pay(effect, "--wait", "0").status() == 70 })
	u.repeat(absent...)
	u.hasEffects(1)
}

func TestNothingIsAbsentWhileAProcessMayStillAct(t *testing.T) {
	setsid := testenv.Program(t, "setsid", "install util-linux")
	u := newUser(t)
	c := u.pay(setsid+" sh -c '"+hold+effect+"'; :", "--lease", "1s", "--timeout", "8s", "--settle", "1ms").start()
	u.awaitHold()
	require.NoError(t, c.Process.Kill())
	c.exits(-1)
	u.until("its time has passed", func() bool {
		return !strings.Contains(u.idem("list", "--store", "mcp", "--json").exits(0).stdout.String(), "settles_in_ns")
	})
	check := []string{"--check", "cat effects || exit 3", "--absent-exit", "3"}
	u.pay(effect, check...).exits(75).says("a process of an earlier attempt")
	u.write("go", "")
	u.repeat(check...)
	u.hasEffects(1)
}
