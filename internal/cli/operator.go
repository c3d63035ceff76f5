package cli

import "github.com/spf13/cobra"

func operatorCommands() []*cobra.Command { return nil }
