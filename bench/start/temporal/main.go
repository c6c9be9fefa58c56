// Command temporal starts embedded Temporal in a folder, as `rollfarm run` does, says that it serves, and exits.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/rollfarm/rollfarm/orchestrator/embedded"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: temporal DIR")
	}
	if _, err := embedded.StartTemporal(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
	fmt.Println("serving")
}
