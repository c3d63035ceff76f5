package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

type serveFlags struct {
	guardFlags
	watch watchFlags
	name  string
}

func serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Guard the functions of the program that starts it",
		Long: `Guard the functions of the program that starts it.

The packages for TypeScript and Python start this command by themselves, and speak
JSON Lines with it on its standard input and output. It ends when its input does.
Its store is "mcp" by default: a SQLite file in the user's state directory.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.register(cmd)
	f.watch.register(cmd)
	cmd.Flags().StringVar(&f.name, "name", "", "the `NAME` that keeps this program's keys apart from others' in the same store")
	cmd.Flags().Lookup("store").DefValue = "mcp"
	return cmd
}

func (f *serveFlags) run(cmd *cobra.Command) (err error) {
	if err := f.watch.check(); err != nil {
		return err
	}
	if err := f.useStateDir(cmd); err != nil {
		return err
	}
	b, guard, err := f.open(cmd, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	defer surviveBrokenPipes()()

	log := newLogger(cmd)
	stopWatching := f.watch.start(cmd, b, guard, nil)
	err = serve.Serve(cmd.Context(), guard, f.name, log, cmd.InOrStdin(), cmd.OutOrStdout())
	stopWatching()

	ctx, cancel := drainContext(cmd.Context(), f.cfg.Timeout)
	defer cancel()
	return errors.Join(err, guard.Shutdown(ctx))
}
