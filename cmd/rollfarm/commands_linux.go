package main

import "github.com/spf13/cobra"

// hostCommands are those that run sandboxes or servers.
func hostCommands() []*cobra.Command {
	return []*cobra.Command{
		newRunCommand(openExecutor), newCheckCommand(openExecutor), newRescoreCommand(openExecutor), newReplayCommand(),
		newShellCommand(), newMCPCommand(), newDoctorCommand(), newGCCommand(), newServeCommand(), newWorkerCommand(),
	}
}
