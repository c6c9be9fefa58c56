//go:build linux

package main

import (
	"log/slog"
	"os"

	"github.com/spf13/cobra"
)

func registerLogFlag(cmd *cobra.Command, format *string) {
	cmd.Flags().StringVar(format, "log-format", "text", "write the log to standard error as `text|json`")
}

// newLogger also becomes the default, which libraries use.
func newLogger(format string) (*slog.Logger, error) {
	switch format {
	case "text":
		slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	case "json":
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, nil)))
	default:
		return nil, usagef("--log-format is text or json, not %q", format)
	}
	return slog.Default(), nil
}
