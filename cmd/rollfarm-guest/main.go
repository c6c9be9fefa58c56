// Command rollfarm-guest is the first process of every sandbox. rollfarm starts it; people do not.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/rollfarm/rollfarm/worker/guest"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "rollfarm-guest:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) > 1 && args[0] == "small-pages" && os.Getpid() != 1:
		return guest.ExecWithSmallPages(args[1:])
	case os.Getpid() != 1:
	case os.Getenv("ROLLFARM_VM") != "": // a kernel puts whatever it does not know among the arguments
		return guest.BootVM(os.Getenv("ROLLFARM_VM"))
	case len(args) == 0:
	case args[0] == "gvisor" && len(args) == 2:
		return guest.BootGVisor(args[1])
	case args[0] == "template":
		return guest.RunTemplate()
	case args[0] == "sandbox":
		return guest.RunSandbox()
	case args[0] == "unpack":
		return guest.UnpackImage()
	case args[0] == "empty":
		return guest.EmptyFolder()
	}
	return errors.New("this program runs inside sandboxes; use rollfarm, and keep the two in one folder")
}
