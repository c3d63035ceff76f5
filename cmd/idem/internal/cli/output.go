package cli

import (
	"bufio"
	"fmt"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

// A page is a command's text. All that goes on it is made printable, so no caller
// of its methods can forget to.
type page struct {
	out   *bufio.Writer
	table *tabwriter.Writer
}

func newPage(cmd *cobra.Command) *page {
	out := bufio.NewWriter(cmd.OutOrStdout())
	return &page{out, tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
}

func (p *page) linef(format string, args ...any) {
	_ = p.table.Flush() // out keeps the error for close
	fmt.Fprintln(p.out, printable.String(fmt.Sprintf(format, args...)))
}

func (p *page) row(cells ...string) {
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	for i, cell := range cells {
		if i > 0 {
			fmt.Fprint(p.table, "\t")
		}
		fmt.Fprint(p.table, printable.String(cell))
	}
	fmt.Fprintln(p.table)
}

func (p *page) close() error {
	_ = p.table.Flush()
	return p.out.Flush()
}

func warnf(cmd *cobra.Command, format string, args ...any) {
	fmt.Fprintln(cmd.ErrOrStderr(), "idem: warning:", printable.String(fmt.Sprintf(format, args...)))
}

func printJSON[T any](cmd *cobra.Command, v T) error { return printable.JSON(cmd.OutOrStdout(), v) }

// counted returns "1 run" or "2 runs".
func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

func timeText(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func statusText(status int) string {
	if status == 0 {
		return "-"
	}
	return strconv.Itoa(status)
}
