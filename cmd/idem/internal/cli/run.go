package cli

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/child"
	"github.com/idempotency/idempotency/cmd/idem/internal/command"
	"github.com/idempotency/idempotency/internal/settings"
)

// A runError ends "idem run" with a status, after printing its notes if it has any.
type runError struct {
	command.Ending
	interrupted bool // by SIGINT
}

func (e *runError) Error() string { return strings.Join(e.Notes, "\n") }

// runStatus does not give a mistake the usual 2, which could be the command's. After
// SIGINT it ends the process by that signal, so it must be called last.
func runStatus(err error) int {
	if e, ok := errors.AsType[*runError](err); ok {
		if e.interrupted {
			child.DieOfInterrupt()
		}
		return e.Status
	}
	return command.ExitUsage
}

type runFlags struct {
	guardFlags
	spec command.Spec
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run --name NAME (--field NAME=VALUE… | --key KEY | --ttl TIME) -- COMMAND [ARG…]",
		Short: "Run a command once, however often it is asked for",
		Long: `Run a command once, however often it is asked for.

The name and the fields, or the name and the key, say which action this is. A repeat
prints the first output and exits with the first status. The command and the check
get $IDEM_DOWNSTREAM_KEY, and each field as $IDEM_FIELD_NAME.

The exit status is the command's, or one of these. If the command exits with one
of them, that is returned as 1.
  75  nothing ran, or it is still running: try again
  70  the outcome is unknown
  65  the key was used with other fields
  64  the flags are wrong, and nothing ran

A command that is missing gives 127, and one that cannot be executed 126.

The default store is a SQLite file in the user's state directory. To other commands
it is --store mcp.`,
		Example: `  idem run --name file-declaration --field property=P1 --field arrival=2026-09-08 \
    --check ./find-declaration.sh --absent-exit 3 -- ./file-declaration.sh`,
		RunE: func(cmd *cobra.Command, args []string) error {
			f.spec.Args, f.spec.TTL, f.spec.TTLGiven = args, f.cfg.TTL, cmd.Flags().Changed("ttl")
			if err := f.check(cmd); err != nil {
				return err
			}
			interrupts := make(chan os.Signal, 1)
			signal.Notify(interrupts, os.Interrupt) // so that a second one, too, waits for the record
			end := f.run(cmd)
			signal.Stop(interrupts)
			return &runError{end, len(interrupts) > 0}
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // a command's own --help must not pass for its success
	// None of these is read from the environment, where a stray variable would let a command run again.
	flags.StringVar(&f.spec.Name, "name", "", "the `NAME` of the action (required)")
	flags.StringArrayVar(&f.spec.Fields, "field", nil, "a `NAME=VALUE` that tells this action from others of its name (repeatable)")
	flags.StringVar(&f.spec.Key, "key", "", "the `KEY` that does so instead; any fields must then stay the same")
	flags.StringVar(&f.spec.Check, "check", "", "the shell `COMMAND` that looks for the effect: if it prints something and exits with 0, that is the result")
	flags.IntVar(&f.spec.AbsentExit, "absent-exit", 0, "the `STATUS` with which the check says that there is no effect")
	flags.BoolVar(&f.spec.ReadBeforeWrite, "read-before-write", false, "ask the check before every run")
	flags.IntSliceVar(&f.spec.NoEffectExits, "no-effect-exit", nil, "a `STATUS` with which the command says that it did nothing, so that a repeat runs (repeatable)")
	flags.DurationVar(&f.cfg.TTL, "ttl", settings.TTL, "how long a result is replayed, after which the command would run again")
	f.register(cmd)
	flags.Lookup("store").DefValue = "mcp"
	return cmd
}

func (f *runFlags) check(cmd *cobra.Command) error {
	var errs []error
	if cmd.ArgsLenAtDash() != 0 || len(f.spec.Args) == 0 || f.spec.Args[0] == "" {
		// Else half of a value that lacks its quotes would be taken for the command.
		return errors.New("give the flags, then --, then the command; see idem run --help")
	}
	for _, name := range []string{"key", "check"} {
		// As from a variable that is not set.
		if flag := cmd.Flags().Lookup(name); flag.Changed && strings.TrimSpace(flag.Value.String()) == "" {
			errs = append(errs, fmt.Errorf("--%s is empty: give one, or leave the flag out", name))
		}
	}
	if cmd.Flags().Changed("absent-exit") && f.spec.AbsentExit == 0 {
		errs = append(errs, errors.New("--absent-exit is 0, which means found"))
	}
	if strings.HasPrefix(f.Store, "memory") {
		errs = append(errs, errors.New("the store is memory, which ends with this process, so every repeat would run"))
	}
	_, err := f.config()
	return errors.Join(append(errs, f.spec.Validate(), err)...)
}

func (f *runFlags) run(cmd *cobra.Command) command.Ending {
	surviveBrokenPipes() // for good, as the notes are still to be printed after this returns
	if err := f.useStateDir(cmd); err != nil {
		return command.NothingRan(err)
	}
	b, guard, err := f.open(cmd, nil)
	if err != nil {
		return command.NothingRan(err)
	}
	defer b.Close()
	end := command.Run(cmd.Context(), guard, f.spec, command.Caller{
		Stdin: cmd.InOrStdin(), Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(), Env: environWithoutSecrets(),
	})
	if end.Status == command.ExitUnknown {
		store := b.StoreName
		if !cmd.Flags().Changed("store") {
			store = f.Store
		}
		end.Notes = append(end.Notes, fmt.Sprintf(`do not run it another way: see "idem show %s --store %s", and "idem resolve --help"`, end.ID, store))
	}

	ctx, cancel := drainContext(cmd.Context(), 0)
	defer cancel()
	if guard.Shutdown(ctx) != nil {
		end.Notes = append(end.Notes, "how this attempt ended could not be saved, so a repeat may be told that its outcome is unknown")
	}
	return end
}
