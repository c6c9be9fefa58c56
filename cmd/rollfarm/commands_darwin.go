package main

import "github.com/spf13/cobra"

// hostCommands only explain themselves here: on macOS the program is a client of remote farms.
func hostCommands() (commands []*cobra.Command) {
	for _, name := range []string{"run", "check", "rescore", "replay", "shell", "mcp", "doctor", "gc", "serve", "worker"} {
		commands = append(commands, &cobra.Command{
			Use: name, Hidden: true, DisableFlagParsing: true,
			RunE: func(*cobra.Command, []string) error { return needsLinux(name) },
		})
	}
	return commands
}

func newFolderRetrier(*cobra.Command) folderRetrier {
	return func(string, bool) error { return needsLinux("retry DIR") }
}

func needsLinux(command string) error {
	return usagef("`rollfarm %s` needs Linux; from this machine, set ROLLFARM_URL to a farm and use `rollfarm submit`", command)
}
