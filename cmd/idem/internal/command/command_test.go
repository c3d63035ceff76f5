//go:build unix

package command_test

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestARepeatGetsTheFirstOutputAndStatus(t *testing.T) {
	u := newUser(t)
	const binary = "\x00\xff\r\n\x1b[2J"
	first := u.pay(effect+"cat; echo declined >&2; exit 9", "--field", "to=acme", "--key", "k")
	first.Stdin = strings.NewReader(binary)
	assert.Equal(t, "declined\n", first.exits(9).prints(binary).stderr.String())

	u.env = append(u.env, "IDEM_NAME=other", "IDEM_KEY=k", "IDEM_FIELD=a=b", "IDEM_FIELD_TO=x", "IDEM_NO_EFFECT_EXIT=9")
	u.idem("run", "--field", "to=acme", "--field", "invoice=A-7", "--name", "pay", "--key", "k", "--", "./gone").
		exits(9).prints(binary).says("declined\n").says("not run again")
	u.hasEffects(1)
	u.pay(effect, "--field", "to=other").exits(0)
	u.pay(effect, "--field", "to=acme", "--name", "refund").exits(0)
	u.hasEffects(3)
}

func TestAReplayNamesTheTTL(t *testing.T) {
	u := newUser(t)
	u.pay(effect).exits(0)
	u.pay(effect).exits(0).says("--ttl (24h0m0s)")
	backup := []string{"run", "--name", "backup", "--ttl", "12h", "--", "sh", "-c", effect}
	u.idem(backup...).exits(0)
	u.idem(backup...).exits(0).says("--ttl (12h0m0s)")
	u.hasEffects(2)
}

func TestAKeyIsBoundToItsFields(t *testing.T) {
	u := newUser(t)
	u.pay(effect, "--key", "k").exits(0)
	u.pay(effect, "--key", "k").exits(0)
	u.pay(effect, "--key", "k", "--field", "amount=2").exits(65).says("other fields")
	u.hasEffects(1)
	assert.Contains(t, u.idem("show", "--store", "mcp", "--key", "k", "--scope", "(run) pay").exits(0).stdout.String(), "A-7")
}

func TestConcurrentRunsHaveOneEffect(t *testing.T) {
	u := newUser(t)
	var calls []*call
	for range 5 {
		calls = append(calls, u.pay(effect+hold+"echo paid", "--wait", "2m").start())
	}
	u.awaitHold()
	u.pay(effect, "--wait", "0").exits(75).says("still running")
	u.write("go", "")
	for _, c := range calls {
		c.exits(0).prints("paid\n")
	}
	u.hasEffects(1)
}

func TestAFailureProvesNothing(t *testing.T) {
	u := newUser(t)
	u.pay(effect + "echo sent; echo timed out >&2; exit 9").exits(9).prints("sent\n")
	u.pay(effect).exits(70).says("status 9: timed out")
	u.pay(effect+"exit 9", "--key", "k", "--check", "echo found").exits(9)
	u.pay(effect, "--key", "k", "--check", "echo found").exits(0).prints("found\n")
	u.hasEffects(2)
}

func TestStatuses(t *testing.T) {
	for exit, want := range map[int]int{2: 2, 64: 1, 65: 1, 70: 1, 75: 1, 124: 70, 128: 128, 129: 70, 192: 70, 193: 193} {
		t.Run(strconv.Itoa(exit), func(t *testing.T) {
			u := newUser(t)
			for range 2 {
				if c := u.pay(effect+"exit "+strconv.Itoa(exit), "--key", "k").exits(want); want == 1 {
					c.says("exited with " + strconv.Itoa(exit))
				}
			}
			u.hasEffects(1)
		})
	}
}

func TestTheKeyStaysFreeIfNothingHappened(t *testing.T) {
	u := newUser(t)
	u.write("not-executable", effect)
	u.program("install", "not-executable", "no-interpreter").exits(0)
	for program, status := range map[string]int{"./gone": 127, "no-such-program": 127, "./not-executable": 126, "./no-interpreter": 126, "/": 126} {
		u.idem("run", "--name", "pay", "--field", "invoice=A-7", "--", program).exits(status).says("did not start")
	}
	u.pay(effect, "--store", "sqlite:no/such.db").exits(75).says("nothing ran")
	u.pay("echo busy; exit 4", "--no-effect-exit", "4,5").exits(4).prints("busy\n")
	u.pay(effect).exits(0)
	u.hasEffects(1)
}

func TestMistakesRunNothing(t *testing.T) {
	u := newUser(t)
	for flags, why := range map[string]string{
		"--field invoice=A-7":           "given twice",
		"--field a-b=1 --field A_B=2":   "both be $IDEM_FIELD_A_B",
		"--field to":                    "want NAME=VALUE",
		"--field =x":                    "want NAME=VALUE",
		"--field to=":                   "is empty",
		"--field to=Ann Lee":            "then --",
		"--name=":                       "--name",
		"--key=":                        "--key is empty",
		"--check=":                      "--check is empty",
		"--check false|head":            "has a pipeline",
		"--absent-exit 3":               "needs --check",
		"--check x --absent-exit 0":     "means found",
		"--check x --absent-exit 1":     "want 3 to",
		"--check x --absent-exit 2":     "want 3 to",
		"--check x --absent-exit 124":   "want 3 to",
		"--check x --absent-exit 126":   "want 3 to",
		"--check x --read-before-write": "needs --check and --absent-exit",
		"--no-effect-exit 0":            "want 1 to 255",
		"--no-effect-exit 137":          "want 1 to 255",
		"--store memory":                "every repeat would run",
		"--timeout -1s":                 "Timeout",
		"--no-such-flag":                "unknown flag",
	} {
		u.pay(effect, strings.Fields(flags)...).exits(64).says(why)
	}
	u.idem("run", "--name", "pay", "--", "true").exits(64).says("--field NAME=VALUE or --key")
	u.idem("run", "--name", "pay", "--key", "k", "sh", "--help").exits(64)
	files, err := os.ReadDir(u.dir)
	require.NoError(t, err)
	assert.Empty(t, files)
}

func TestCommandsGetTheirOwnFieldsAndNoSecret(t *testing.T) {
	u := newUser(t)
	u.env = append(u.env, "IDEM_SEAL_KEYS="+strings.Repeat("0a", 32), "IDEM_STORE=sqlite:outer.db", "IDEM_NOTIFY=secret")
	const ours = "env | grep ^IDEM_ | sort"
	const want = "IDEM_DOWNSTREAM_KEY=fa2fe85022e03e58dea11e8a1459220b\nIDEM_FIELD_ARRIVAL=2026-09-08\nIDEM_FIELD_PROPERTY=P1\n"
	u.write("ours", ours)
	u.pay(ours + " >outer; idem run --name file-declaration --field property=P1 --field arrival=2026-09-08 " +
		"--read-before-write --absent-exit 3 --check 'sh ours >check; exit 3' -- sh -c '" + ours + "'").exits(0).prints(want)
	assert.Equal(t, want, u.read("check"))
	assert.Regexp(t, `^IDEM_DOWNSTREAM_KEY=\w{32}\nIDEM_FIELD_INVOICE=A-7\n$`, u.read("outer"))

	u.pay(effect).exits(0).prints(want)
	assert.NotContains(t, u.read("outer.db")+u.read("outer.db-wal"), "IDEM_FIELD_ARRIVAL")
	u.env = u.env[:len(u.env)-3]
	u.pay(effect, "--store", "sqlite:outer.db").exits(70).says("sealed")
	u.hasEffects(0)
}

func TestAnOperatorSettlesAnUnknownOutcome(t *testing.T) {
	u := newUser(t)
	id := u.pay(effect + "kill -9 $$").exits(70).says("--store mcp").id()
	for _, args := range [][]string{{"list"}, {"show", id}, {"find", "invoice=A-7"}} {
		out := u.idem(append(args, "--store", "mcp", "--json")...).exits(0).stdout.String()
		assert.Contains(t, out, id)
		assert.Regexp(t, `"invoice": ?"A-7"`, out)
	}
	resolve := func(args ...string) {
		u.idem(append([]string{"resolve", id, "--store", "mcp", "--reason", "the statement"}, args...)...).exits(0)
	}
	resolve("--did-not-happen")
	u.pay(effect + "exit 5").exits(5)
	resolve("--happened", "--body", "receipt 881")
	u.pay(effect).exits(0).prints("receipt 881")
	u.hasEffects(2)

	id = u.pay("exit 124", "--key", "k").exits(70).id()
	resolve("--happened", "--status", "402", "--body", "declined")
	u.pay(effect, "--key", "k").exits(1).prints("declined")
}

func TestABrokenCheckIsNeverAbsent(t *testing.T) {
	u := newUser(t)
	u.pay("exit 124").exits(70)
	for _, check := range []string{"exit 1", "exit 4", "sh -c 'false | head -1'", "echo", "./gone", "kill -9 $$", "trap 'exit 3' TERM; " + hold} {
		flags := []string{"--check", check, "--absent-exit", "3", "--timeout", "3s"}
		u.pay(effect, flags...).exits(70).says("the check failed")
		u.pay(effect, append(flags, "--key", "k", "--read-before-write")...).exits(75).says("the check failed")
	}
	u.pay(effect, "--check", "exit 3").exits(70)
	u.pay(effect, "--check", "exit 3", "--absent-exit", "3").exits(75).says("may still take effect")

	u.pay(effect, "--check", "echo found").exits(0).prints("found\n").says("the check found")
	u.pay(effect).exits(0).prints("found\n")
	u.pay(effect, "--key", "k", "--read-before-write", "--check", "echo before", "--absent-exit", "3").exits(0).prints("before\n")
	u.hasEffects(0)
}

func TestTheManualsCheck(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/run.md")
	require.NoError(t, err)
	script := regexp.MustCompile("(?s)```sh\n(#!/bin/sh\n.*?)```").FindSubmatch(page)
	require.NotNil(t, script)
	u := newUser(t)
	u.write("check", "curl() { cat answer; }\n"+string(script[1]))
	file := func(property string) *call {
		return u.pay(effect, "--field", "property="+property, "--check", "sh check", "--absent-exit", "3", "--read-before-write")
	}
	file("P1").exits(75).says("the check failed")
	u.write("answer", "P1\nP22\n")
	file("P1").exits(0).prints("P1\n")
	u.hasEffects(0)
	file("P2").exits(0)
	u.hasEffects(1)
}

func TestTheManualsSnippets(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/run.md")
	require.NoError(t, err)
	for language, program := range map[string][2]string{"sh": {"sh", "-c"}, "python": {"python3", "-c"}, "js": {"node", "-e"}} {
		t.Run(language, func(t *testing.T) {
			path := testenv.Program(t, program[0], "install "+program[0])
			snippet := regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindSubmatch(page)
			require.NotNil(t, snippet)
			u := newUser(t)
			// A file that this process wrote could still be open in a fork, and so not executable.
			u.write("script", "#!/bin/sh\n"+effect+`echo "filed $IDEM_FIELD_PROPERTY"`)
			u.program("install", "script", "file-declaration.sh").exits(0)
			u.program(path, program[1], string(snippet[1])).exits(0).prints("filed P1\n")
			u.program(path, program[1], string(snippet[1])).exits(0).prints("filed P1\n").says("not run again")
			u.hasEffects(1)
		})
	}
}

func TestAnOperatorIsToldNoHTTPStatusOfACommand(t *testing.T) {
	u := newUser(t)
	u.pay(effect, "--key", "k").exits(0)
	assert.Contains(t, u.idem("show", "--store", "mcp", "--key", "k", "--scope", "(run) pay").exits(0).stdout.String(), "done: a result was saved")
	assert.Regexp(t, `(?m)succeeded$`, u.idem("find", "--store", "mcp", "invoice=A-7").exits(0).stdout.String())
}
