package cli

import "github.com/spf13/cobra"

func proxyCommands() []*cobra.Command { return nil }
