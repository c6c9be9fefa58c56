package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
)

func newValidateCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "validate JOB",
		Short: "Check a job file and the files that it names, without running it",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			job, err := datasets.Compile(cmd.Context(), args[0], discardingSink{})
			if asJSON {
				return errors.Join(err, printValidationJSON(cmd.OutOrStdout(), job, err))
			}
			if err != nil {
				return err
			}
			for _, warning := range job.Warnings {
				cmd.PrintErrln("warning:", warning)
			}
			m := job.Manifest
			_, err = fmt.Fprintf(cmd.OutOrStdout(),
				"%s is valid\n  name       %s\n  tasks      %d\n  rollouts   %d\n  agent      %s\n  isolation  %s\n  digest     %s\n",
				args[0], m.Name, m.Tasks, m.Rollouts, m.Agent.Kind, m.Isolation, job.Digest)
			return err
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print the summary, or the errors, as JSON")
	return command
}

func printValidationJSON(w io.Writer, job datasets.Compiled, err error) error {
	var report map[string]any
	if m := job.Manifest; err == nil {
		report = map[string]any{
			"valid": true, "name": m.Name, "tasks": m.Tasks, "rollouts": m.Rollouts, "agent": m.Agent.Kind,
			"isolation": m.Isolation, "digest": job.Digest, "warnings": append([]string{}, job.Warnings...),
		}
	} else if faults := inputErrorsIn(err); len(faults) > 0 {
		report = map[string]any{"valid": false, "errors": faults}
	} else {
		return nil // the job was not judged
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}

func inputErrorsIn(err error) (all []*tasks.InputError) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			all = append(all, inputErrorsIn(err)...)
		}
	} else if fault, ok := errors.AsType[*tasks.InputError](err); ok {
		all = append(all, fault)
	}
	return all
}

// discardingSink names content as a store would, and keeps none of it.
type discardingSink struct{}

func (discardingSink) Put(_ context.Context, r io.Reader) (string, int64, error) {
	hash := sha256.New()
	size, err := io.Copy(hash, r)
	return fmt.Sprintf("sha256:%x", hash.Sum(nil)), size, err
}
