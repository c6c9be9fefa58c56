package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/orchestrator/api"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
)

func newTasksetCommand() *cobra.Command {
	var flags remoteFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "taskset NAME JOB|DATASET",
		Short: "Register a job's or a dataset's tasks with a farm, for rewards on demand, and print NAME@DIGEST",
		Args:  takes(2, "a name, and a job file (.yaml) or a dataset"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !regexp.MustCompile(tasksets.NamePattern).MatchString(args[0]) {
				return usagef("%q cannot name a task set; use up to 100 letters, digits, '.', '_' and '-', starting with a letter or digit", args[0])
			}
			farm, err := flags.connect(cmd)
			if err != nil {
				return err
			}
			digest, err := sendTasks(cmd.Context(), farm, args[1])
			if err != nil {
				return err
			}
			var set api.Registered
			err = farm.persist(cmd.Context(), func() error {
				ctx, cancel := context.WithTimeout(cmd.Context(), submitTimeout)
				defer cancel()
				return farm.Call(ctx, http.MethodPut, "/v1/tasksets/"+args[0], api.TasksetPlan{Plan: digest}, &set)
			})
			if err != nil {
				return err
			} else if asJSON {
				return printJSON(cmd.OutOrStdout(), set)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), oneLine(set.Ref))
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the set as JSON")
	flags.register(cmd)
	return cmd
}

// sendTasks compiles them, and uploads what the farm lacks of their plan.
func sendTasks(ctx context.Context, farm *remote, path string) (digest string, err error) {
	dir, err := home.Open()
	if err != nil {
		return "", err
	}
	release, err := holdBlobs(dir)
	if err != nil {
		return "", err
	}
	defer release()
	compiled, err := datasets.CompileTasks(ctx, path, dir.Blobs())
	if err != nil {
		return "", explain(err)
	}
	for _, warning := range compiled.Warnings {
		farm.display.notice("warning: " + warning)
	}
	needed, err := plan.Check(ctx, dir.Blobs(), compiled.Digest)
	if errors.Is(err, plan.ErrInvalid) {
		return "", usagef("a farm cannot take %s: %w", path, err)
	} else if err != nil {
		return "", explain(err)
	}
	for digests := range slices.Chunk(needed, api.MaxDigests) {
		if err := farm.uploadMissing(ctx, dir.Blobs(), digests); err != nil {
			return "", err
		}
	}
	return compiled.Digest, nil
}
