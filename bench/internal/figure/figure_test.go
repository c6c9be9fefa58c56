package figure

import (
	"context"
	"encoding/xml"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestContendersTakeTurns(t *testing.T) {
	order := ""
	named := func(name string) Contender {
		return Contender{name, func(context.Context) (float64, error) {
			order += name
			return float64(len(order)), nil
		}}
	}
	all, err := Interleave(t.Context(), 4, named("a"), named("b"), named("c"))
	if err != nil || order != "abcbcacababc" {
		t.Fatalf("the order was %s: %v", order, err)
	}
	if b := all[1]; b.Name != "b" || b.Median() != 6.5 || b.Spread() != "2–11" || b.Quantile(0.75) != 9 || b.Quantile(1) != 11 {
		t.Errorf("%+v has the median %v and the spread %s", b, b.Median(), b.Spread())
	}
	wrong := Contender{"cheat", func(context.Context) (float64, error) { return 1, errors.New("wrong verdict") }}
	if _, err := Interleave(t.Context(), 1, named("a"), wrong); err == nil || err.Error() != "cheat: wrong verdict" {
		t.Errorf("got %v", err)
	}
	if _, err := Interleave(t.Context(), 0, named("a")); err == nil {
		t.Error("no rounds are no error")
	}
}

func TestNumber(t *testing.T) {
	for value, want := range map[float64]string{0: "0", 0.01234: "0.0123", 2.5: "2.5", 99.96: "100", 999.6: "1,000", -123456.7: "-123,457", 1e6: "1,000,000"} {
		if got := Number(value); got != want {
			t.Errorf("%v is written as %s, not %s", value, got, want)
		}
	}
}

const blankPage = "top\n<!-- table: summary -->\n<!-- end -->\none\n<!-- table: speed -->\nstale\n<!-- end -->\ntwo\n<!-- table: size -->\n<!-- end -->\n"

func pageWith(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "page.md")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSeparateRunsShareTheSummary(t *testing.T) {
	path := pageWith(t, blankPage)
	table := func(name, cell string, targets ...Target) Table {
		return Table{name, []string{"A"}, [][]string{{cell}}, targets}
	}
	for _, run := range []Table{
		table("speed", "old", Target{Measure: "Withdrawn", Got: 1, Must: 1}),
		table("size", "s",
			Target{Measure: "Alive", Got: 1600, Must: 750, Aim: 1500, Emulated: true},
			Target{Measure: "Each <VM>", Got: 10.001, Must: 10, Aim: 4, LowerIsBetter: true, Unit: "MiB"},
			Target{Measure: "Added", Got: -2, Must: 15, LowerIsBetter: true, Unit: "%"}),
		table("speed", "new", Target{Measure: "Rate", Got: 3.14159, Must: 2.5, Aim: 5, Unit: "×"}),
	} {
		if err := update(path, []Table{run}); err != nil {
			t.Fatal(err)
		}
	}
	want := `top
<!-- table: summary -->

| Measure | Measured | Must | Aim | Result | Emulated |
|---|---|---|---|---|---|
| Rate <!-- speed --> | 3.14× | ≥ 2.5× | ≥ 5× | met | no |
| Alive <!-- size --> | 1,600 | ≥ 750 | ≥ 1,500 | met, aim too | yes |
| Each <VM> <!-- size --> | 10 MiB | ≤ 10 MiB | ≤ 4 MiB | **missed** | no |
| Added <!-- size --> | -2% | ≤ 15% |  | met | no |

<!-- end -->
one
<!-- table: speed -->

| A |
|---|
| new |

<!-- end -->
two
<!-- table: size -->

| A |
|---|
| s |

<!-- end -->
`
	if got, _ := os.ReadFile(path); string(got) != want {
		t.Errorf("the page is:\n%s", got)
	}
	var drawn struct {
		Bars []struct {
			Texts []string `xml:"text"`
		} `xml:"g"`
	}
	svg, _ := os.ReadFile(strings.TrimSuffix(path, "md") + "svg")
	if err := xml.Unmarshal(svg, &drawn); err != nil || len(drawn.Bars) != 4 || drawn.Bars[2].Texts[1] != "10 MiB, missed" {
		t.Errorf("the chart has %+v: %v", drawn, err)
	}
}

func TestAPageIsLeftAloneUnlessAllFits(t *testing.T) {
	for name, c := range map[string]struct {
		page  string
		table Table
	}{
		"no marker":     {blankPage, Table{Name: "other"}},
		"no end":        {strings.Replace(blankPage, "stale\n"+endMarker, "", 1), Table{Name: "speed"}},
		"a damaged row": {strings.Replace(blankPage, endMarker, "| A |\n|---|\n| ? |\n"+endMarker, 1), Table{Name: "speed"}},
		"no number":     {blankPage, Table{Name: "speed", Targets: []Target{{Measure: "Rate", Got: math.Inf(1), Must: 1}}}},
	} {
		path := pageWith(t, c.page)
		err := update(path, []Table{c.table})
		if got, _ := os.ReadFile(path); err == nil || string(got) != c.page {
			t.Errorf("%s: got %v, and the page:\n%s", name, err, got)
		}
	}
}
