package cli_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnEmptyListNamesItsStore(t *testing.T) {
	d := sqliteDesk(t)
	assert.Equal(t, "No records in the store "+d.opts.Store+".\n", d.text("list"))
}
