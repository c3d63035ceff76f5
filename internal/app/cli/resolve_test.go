package cli_test

import (
	"os"
	"path/filepath"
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
	assert.Equal(t, "No records.\n", d.text("list", "--state", "failed"))

	export := filepath.Join(t.TempDir(), "effects.csv")
	require.NoError(t, os.WriteFile(export, []byte("invoice,amount\nA-1,5\n"), 0o600))
	assert.Regexp(t, `"failed_with_effect": ?\[\]`, d.text("audit", "--effects", export, "--match", "invoice", "--json"))
}
