package main

import (
	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
)

func newSchemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of job files, for editors",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return printJSON(cmd.OutOrStdout(), datasets.JobSchema()) },
	}
}
