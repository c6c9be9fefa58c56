// Command memory measures what requests cost a real `rollfarm serve`, and whether its memory stays level.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

const mib = 1 << 20

var (
	tables = flag.String("tables", "routes,crowds,level", "which tables to measure")
	only   = flag.String("only", "", "measure only the requests whose route and name match this `pattern`")
	items  = flag.Int("items", 1_000_000, "how many items to score for the table level")
)

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) error {
	measures := map[string]func(context.Context, string) (figure.Table, error){
		"routes": measureRoutes, "crowds": measureCrowds, "level": measureLevel,
	}
	for name := range strings.SplitSeq(*tables, ",") {
		if measures[name] == nil {
			return fmt.Errorf("there is no table %q; give routes, crowds or level", name)
		}
		table, err := measures[name](ctx, scratch)
		if err == nil {
			err = figure.Publish(table)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// withServer lends a new server, whose heap has grown to its working size.
func withServer(ctx context.Context, scratch string, use func(*rig.Server) error, flags ...string) error {
	s, err := rig.Serve(ctx, scratch, append(flags, "--runtime", "namespace")...)
	if err != nil {
		return err
	}
	for call := -4; call < 0 && err == nil; call++ {
		err = scoreBatch(ctx, s, call)
	}
	if err == nil {
		err = use(s)
	}
	_, stopped := s.Stop()
	return errors.Join(err, stopped)
}

func inMiB(size int64) string { return figure.Number(float64(size) / mib) }
