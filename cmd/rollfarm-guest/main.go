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
	case os.Getpid() != 1:
	case os.Getenv("ROLLFARM_VM") != "": // a kernel puts whatever it does not know among the arguments
		return guest.BootVM(os.Getenv("ROLLFARM_VM"))
	}
	return errors.New("this program runs inside sandboxes; use rollfarm, and keep the two in one folder")
}
