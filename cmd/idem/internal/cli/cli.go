// Package cli is the command line of idem.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

// errFinding ends a command that worked, and has reported something wrong.
var errFinding = errors.New("there are findings")

// Run carries out a command and returns its exit status: 0, 1 for a finding, or 2
// for an error, except that "idem run" has its own. A server drains when ctx ends.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:   "idem",
		Short: "Make retried writes safe, and find out what became of them",
		Example: `  idem proxy --upstream http://127.0.0.1:9000
  idem list --state unknown`,
		Version:           version(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return readEnvironment(cmd.Flags()) },
	}
	root.CompletionOptions.HiddenDefaultCmd = true
	root.AddCommand(proxyCommand(), checkCommand(), explainCommand(), mcpCommand(), toolsCommand(), runCommand(), serveCommand(),
		listCommand(), showCommand(), findCommand(), resolveCommand(), statsCommand(), reportCommand(), auditCommand(), consoleCommand())
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errFinding):
		return 1
	case errors.Is(err, idempotency.ErrRecordUnreadable):
		err = fmt.Errorf("%w\nif it is sealed, %s", err, backend.GiveKeys)
	}
	message := backend.Scrub(err.Error(), inputs(args))
	if cmd.Name() == "serve" {
		serve.SayFailed(stdout, message)
	}
	for line := range strings.Lines(message) {
		line = strings.TrimPrefix(strings.TrimSpace(line), "idempotency: ")
		if line != "" {
			fmt.Fprintln(stderr, "idem:", printable.String(line))
		}
	}
	if cmd.Name() == "run" {
		return runStatus(err)
	}
	return 2
}

// environWithoutSecrets returns the environment for another program.
func environWithoutSecrets() []string {
	return slices.DeleteFunc(os.Environ(), func(v string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(v), "=") // Windows ignores a name's case
		return slices.Contains([]string{"IDEM_STORE", "IDEM_JOURNAL", "IDEM_NOTIFY", "IDEM_UPSTREAM", consoleTokenVariable, backend.KeysVariable}, name)
	})
}

// inputs returns all that a password can come in by.
func inputs(args []string) []string {
	return slices.Concat(args, slices.DeleteFunc(os.Environ(), func(v string) bool { return !strings.HasPrefix(v, "IDEM_") }))
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// newLogger returns the log of a command, which goes to its standard error.
func newLogger(cmd *cobra.Command) *slog.Logger {
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
}

const environmentAnnotation = "environment"

// fromEnvironment lets each of the named flags be set by a variable: --lease by IDEM_LEASE.
func fromEnvironment(flags *pflag.FlagSet, names ...string) {
	for _, name := range names {
		f, variable := flags.Lookup(name), "IDEM_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		f.Usage += " [$" + variable + "]"
		_ = flags.SetAnnotation(name, environmentAnnotation, []string{variable}) // Lookup has found it
	}
}

func readEnvironment(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(f *pflag.Flag) {
		for _, variable := range f.Annotations[environmentAnnotation] {
			if value := os.Getenv(variable); value != "" && !f.Changed {
				if err := flags.Set(f.Name, value); err != nil {
					errs = append(errs, fmt.Errorf("%s: %w", variable, err))
				}
			}
		}
	})
	return errors.Join(errs...)
}
