package main

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/api"
)

var (
	// jobIDPattern is the form of the ids that a farm gives.
	jobIDPattern = regexp.MustCompile(`^[a-z2-7]{16}$`)
	// namePattern fits whatever is worth asking a farm about, and no path.
	namePattern = regexp.MustCompile(`^[\w-]{1,128}$`)
)

var takesJobID = cobra.MatchAll(takes(1, "one job's id"), func(_ *cobra.Command, args []string) error { return checkJobID(args[0]) })

func checkJobID(id string) error {
	if !namePattern.MatchString(id) {
		return usagef("%q is not a job's id; `rollfarm jobs` lists them", id)
	}
	return nil
}

// job connects to the farm, and gets a job's status.
func (f *remoteFlags) job(cmd *cobra.Command, id string) (farm *remote, job orchestrator.Status, err error) {
	if err = checkJobID(id); err != nil {
		return nil, job, err
	}
	if farm, err = f.connect(cmd); err == nil {
		err = farm.call(cmd.Context(), http.MethodGet, jobURL(id), nil, &job)
	}
	return farm, job, err
}

type jobsCommand struct {
	remote      remoteFlags
	json        bool
	states      []string
	owner, name string
	limit       int
}

func newJobsCommand() *cobra.Command {
	j := &jobsCommand{}
	cmd := &cobra.Command{
		Use:   "jobs [ID]",
		Short: "List a farm's jobs, the newest first, or show one",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return j.list(cmd)
			}
			_, job, err := j.remote.job(cmd, args[0])
			if err != nil {
				return err
			}
			if j.json {
				return printJSON(cmd.OutOrStdout(), job)
			}
			return printJob(cmd.OutOrStdout(), job)
		},
	}
	cmd.Flags().BoolVar(&j.json, "json", false, "print JSON")
	cmd.Flags().StringSliceVar(&j.states, "state", nil, "list only jobs in these `STATES`: waiting, running, cancelling, finished, cancelled")
	cmd.Flags().StringVar(&j.owner, "owner", "", "list only the jobs of `USER`")
	cmd.Flags().StringVar(&j.name, "name", "", "list only jobs of this `NAME`")
	cmd.Flags().IntVar(&j.limit, "limit", 50, "list up to `N` jobs; 0 lists all")
	j.remote.register(cmd)
	return cmd
}

func (j *jobsCommand) list(cmd *cobra.Command) error {
	if j.limit < 0 {
		return usagef("--limit cannot be negative; 0 lists all")
	}
	farm, err := j.remote.connect(cmd)
	if err != nil {
		return err
	}
	query := url.Values{"state": {strings.Join(j.states, ",")}, "owner": {j.owner}, "name": {j.name}}
	jobs := []orchestrator.Status{}
	for {
		size := 1000
		if j.limit > 0 {
			size = min(size, j.limit-len(jobs))
		}
		query.Set("limit", strconv.Itoa(size))
		var page api.JobList
		if err := farm.call(cmd.Context(), http.MethodGet, "/v1/jobs?"+query.Encode(), nil, &page); err != nil {
			return err
		}
		if jobs = append(jobs, page.Jobs...); page.Next == "" || len(page.Jobs) == 0 {
			break
		}
		if j.limit > 0 && len(jobs) >= j.limit {
			cmd.PrintErrf("note: these are the newest %d; --limit 0 lists all.\n", len(jobs))
			break
		}
		query.Set("after", page.Next)
	}
	if j.json {
		return printJSON(cmd.OutOrStdout(), jobs)
	}
	return printJobs(cmd.OutOrStdout(), jobs)
}

func newWorkersCommand() *cobra.Command {
	var flags remoteFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "workers",
		Short: "List a farm's workers",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.WorkerList
			if err := flags.call(cmd, http.MethodGet, "/v1/workers", &list); err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), list.Workers)
			}
			return printWorkers(cmd.OutOrStdout(), list.Workers)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	flags.register(cmd)
	return cmd
}

func newCancelCommand() *cobra.Command {
	var flags remoteFlags
	var wait, asJSON bool
	cmd := &cobra.Command{
		Use:   "cancel ID",
		Short: "Cancel a farm's job, and keep the results that it has",
		Args:  takesJobID,
		RunE: func(cmd *cobra.Command, args []string) error {
			farm, err := flags.connect(cmd)
			if err != nil {
				return err
			}
			var job orchestrator.Status
			if err = farm.call(cmd.Context(), http.MethodPost, jobURL(args[0])+"/cancel", nil, &job); err == nil && wait {
				job, err = farm.await(cmd.Context(), job)
			}
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), job)
			}
			return printState(cmd, job)
		},
	}
	cmd.Flags().BoolVar(&wait, "wait", false, "return only when the job has ended")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the job as JSON")
	flags.register(cmd)
	return cmd
}

func printState(cmd *cobra.Command, job orchestrator.Status) error {
	_, err := fmt.Fprintln(cmd.OutOrStdout(), oneLine(fmt.Sprintf("%s is %s", job.ID, job.State)))
	return err
}

// folderRetrier is `run --retry` with the job file that made dir.
type folderRetrier func(dir string, asJSON bool) error

func newRetryCommand() *cobra.Command {
	var retryFolder folderRetrier
	var flags remoteFlags
	var ending endingFlags
	cmd := &cobra.Command{
		Use:   "retry ID|DIR",
		Short: "Run again the rollouts of a job that were not scored",
		Long:  "Run again the rollouts of a job that were not scored: on the farm, or for a folder that `run` wrote, on this machine.",
		Args:  takes(1, "one job's id, or one folder of results"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !isMissing(filepath.Join(args[0], stateName)) {
				return retryFolder(args[0], ending.json)
			}
			return retryJob(cmd, &flags, ending, args[0])
		},
	}
	retryFolder = newFolderRetrier(cmd)
	ending.register(cmd)
	flags.register(cmd)
	return cmd
}

func retryJob(cmd *cobra.Command, flags *remoteFlags, ending endingFlags, id string) error {
	farm, before, err := flags.job(cmd, id)
	if err != nil {
		return err
	}
	var job orchestrator.Status
	err = farm.call(cmd.Context(), http.MethodPost, jobURL(id)+"/retry", nil, &job)
	if refusal, ok := errors.AsType[*client.Refusal](err); ok && refusal.Status == http.StatusConflict {
		// The job may be running because of this very request, whose first answer was lost.
		if farm.call(cmd.Context(), http.MethodGet, jobURL(id), nil, &job) == nil && job.Generation > before.Generation {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	if job.Generation == before.Generation {
		cmd.PrintErrln("Every rollout is scored, so there is nothing to retry.")
	}
	if !ending.wait && !ending.json {
		return printState(cmd, job)
	}
	return ending.follow(cmd, farm, job)
}
