package cli_test

import (
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASavedFailureThatHappenedCountsAsOneEffect(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 504)
	d.pay("k", "A-1", 201)
	assert.Contains(t, d.text("show", deskID("k")), "can replace this failure (--happened)")

	d.text("resolve", deskID("k"), "--happened", "--reason", "at the bank", "--status", "201")
	assert.Equal(t, 201, d.pay("k", "A-1", 500).Code)
	assert.Regexp(t, `(?s)status 201 was saved.*1 run, 2 replays; 1 resolution.*happened, an operator said`, d.text("show", deskID("k")))
	assert.Regexp(t, `(?s)"effects_at_least": ?1,.*"effects_at_most": ?1,`, d.text("find", "invoice=A-1", "--json"))
	assert.Contains(t, d.text("stats"), "0 unknown outcomes in 1 write")
	assert.Regexp(t, `^No records in the store \S+\n$`, d.text("list", "--state", "failed"))

	export := filepath.Join(t.TempDir(), "effects.csv")
	require.NoError(t, os.WriteFile(export, []byte("invoice,amount\nA-1,5\n"), 0o600))
	assert.Regexp(t, `"failed_with_effect": ?\[\]`, d.text("audit", "--effects", export, "--match", "invoice", "--json"))
}

func TestAResolutionNamesWhoMadeIt(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 504)
	for by, want := range map[string]string{" ": "--by is empty", strings.Repeat("a", 257): "longer than 256 bytes"} {
		_, stderr := d.idem(2, "resolve", deskID("k"), "--happened", "--reason", "r", "--by", by)
		assert.Contains(t, stderr, want)
	}
	d.text("resolve", deskID("k"), "--happened", "--reason", "at the bank", "--by", "Zoë\x1b[2J")
	for _, args := range [][]string{{"show", deskID("k")}, {"find", "invoice=A-1"}} {
		assert.Regexp(t, `by Zoë[^\x1b]*, reason: at the bank`, d.text(args...))
		assert.Regexp(t, `"by": ?"Zoë`, d.text(append(args, "--json")...))
	}

	me, err := user.Current()
	if err != nil {
		t.Skip("the system's user has no name")
	}
	t.Setenv("IDEM_BY", "stray")
	d.pay("l", "A-2", 504)
	d.text("resolve", deskID("l"), "--did-not-happen", "--reason", "not there")
	assert.Contains(t, d.text("show", deskID("l")), "by "+me.Username+", reason: not there")
}
