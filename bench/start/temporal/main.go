// Command temporal starts embedded Temporal in a folder, says that it serves, and exits.
// Given a cache, it copies an empty database from there, as `rollfarm run` does.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
)

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: temporal DIR [CACHE]")
	}
	if len(os.Args) > 2 {
		embedded.SeedTemporal(context.Background(), os.Args[1], &cache.Cache{Dir: os.Args[2]})
	}
	if _, err := embedded.StartTemporal(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
	fmt.Println("serving")
}
