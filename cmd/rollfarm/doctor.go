//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/home"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// diagnosis is what doctor found.
type diagnosis struct {
	Runtimes []sandbox.Health `json:"runtimes"`
	// Auto is the runtime that a job with no floor would get, or empty.
	Auto string `json:"auto"`
	// Images says why Debian images and the default kernel cannot be built, or is empty.
	Images string `json:"images_problem,omitempty"`
	Home   string `json:"home"`
}

func newDoctorCommand() *cobra.Command {
	var asJSON bool
	var linux kernel.Source
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say which runtimes work on this machine, and how to mend the rest",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := linux.Check(); err != nil {
				return usageError{err}
			}
			found, err := diagnose(cmd.Context(), linux, cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			if asJSON {
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(found)
			} else {
				_, err = io.WriteString(cmd.OutOrStdout(), found.String())
			}
			if err == nil && !found.anyWorks() {
				return exitStatus(1)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the findings as JSON")
	registerKernelFlags(cmd, &linux)
	return cmd
}

func diagnose(ctx context.Context, linux kernel.Source, progress io.Writer) (diagnosis, error) {
	dir, err := home.Open()
	if err != nil {
		return diagnosis{}, err
	}
	m, err := machine.Open(dir, func(line string) { _, _ = fmt.Fprintln(progress, harmless(line)) })
	if err != nil {
		return diagnosis{}, err
	}
	found, all := diagnosis{Home: string(dir)}, runtimes.All(m, linux)
	for _, runtime := range all {
		found.Runtimes = append(found.Runtimes, runtime.Probe(ctx))
	}
	if chosen, err := runtimes.Choose(ctx, all, runtimes.Wish{Name: runtimes.Auto}); err == nil {
		found.Auto = chosen.Name
	}
	if _, err := machine.FindMmdebstrap(); err != nil {
		found.Images = err.Error()
	}
	return found, errors.Join(ctx.Err(), m.Close())
}

func (d diagnosis) anyWorks() bool {
	for _, health := range d.Runtimes {
		if health.Problem == "" {
			return true
		}
	}
	return false
}

func (d diagnosis) String() string {
	var text strings.Builder
	row := func(name, say string) {
		fmt.Fprintf(&text, "%-12s %s\n", name, strings.ReplaceAll(harmless(say), "\n", "\n"+strings.Repeat(" ", 13)))
	}
	for _, health := range d.Runtimes {
		if health.Problem == "" {
			row(health.Runtime, "works")
		} else {
			row(health.Runtime, "does not work: "+health.Problem)
		}
		for _, note := range health.Notes {
			row("", "note: "+note)
		}
		if health.Fix != "" {
			row("", "to mend it: "+health.Fix)
		}
	}
	text.WriteString("\n")
	if d.Auto != "" {
		row("auto", "picks "+d.Auto)
	} else {
		row("auto", "finds no runtime that runs at hardware speed")
	}
	if d.Images != "" {
		row("images", d.Images)
	}
	row("home", d.Home)
	return text.String()
}
