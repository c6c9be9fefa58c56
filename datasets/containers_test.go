package datasets_test

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"
	"golang.org/x/text/encoding/unicode"
)

type tableRow struct {
	ID         int64  `json:"id" parquet:"id"`
	Prompt     string `json:"prompt" parquet:"prompt"`
	Expected   string `json:"expected" parquet:"expected"`
	Completion string `json:"completion" parquet:"completion"`
	Easy       bool   `json:"easy" parquet:"easy"`
}

// containers returns the table in every container, by the path to name.
func containers(t *testing.T, rows []tableRow) map[string]files {
	encode := func(value any, indent string) string {
		data, err := json.Marshal(value)
		if indent != "" {
			data, err = json.MarshalIndent(value, "", indent)
		}
		must(t, err)
		return string(data)
	}
	table := func(comma rune, crlf bool, idFormat string, header ...string) string {
		var out bytes.Buffer
		w := csv.NewWriter(&out)
		w.Comma, w.UseCRLF = comma, crlf
		must(t, w.Write(header))
		for _, r := range rows {
			must(t, w.Write([]string{fmt.Sprintf(idFormat, r.ID), r.Prompt, r.Expected, r.Completion, strings.ToUpper(fmt.Sprint(r.Easy))}))
		}
		w.Flush()
		return out.String()
	}
	var lines, pretty string
	var keyed []string
	shards := files{"d/README.md": "", "d/dataset_info.json": "{}"}
	for i, r := range rows {
		lines, pretty = lines+encode(r, "")+"\n", pretty+encode(r, " ")+"\n"
		keyed = append(keyed, fmt.Sprintf(`"%d": {"prompt": %s`, r.ID, strings.SplitN(encode(r, ""), `"prompt":`, 2)[1]))
		shards[fmt.Sprintf("d/part-%d.jsonl", i)] = encode(r, "")
	}
	var columnar bytes.Buffer
	must(t, parquet.Write(&columnar, rows, parquet.MaxRowsPerRowGroup(5), parquet.Compression(&parquet.Zstd)))
	header := []string{"id", "prompt", "expected", "completion", "easy"}
	excel, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(table('\t', true, "%d", header...))
	must(t, err)
	all := map[string]files{"d": shards, "d/part-*": shards}
	for name, content := range (files{
		"a.jsonl": lines, "pretty.json": pretty, "list.json": encode(rows, "\t"), "keyed.json": "{" + strings.Join(keyed, ",") + "}",
		"wrapped.json": encode(object{"name": "set", "authors": []object{{}}, "data": rows, "version": 1}, ""),
		"a.csv":        table(',', false, "%d", header...), "excel.txt": excel, "hint.csv": "sep=|\n" + table('|', false, "%d", header...),
		"titled.csv": "\uFEFFOur prompt set, v2;;;;\r\n\r\n" + table(';', true, "%d.0", " Task ID", "prompt ", "expected", "completion", "easy") + ";;;;\r\n",
		"a.parquet":  columnar.String(),
	}) {
		all[name], all[name+".gz"] = files{name: content}, files{name + ".gz": gzipped(content)}
	}
	return all
}

func TestEveryContainerGivesTheSamePlan(t *testing.T) {
	pieces := []string{"a", " ", "  ", ",", ";", "\t", "|", `"`, `\`, "\n", "é", "😀", "{", "]", "'", "<", "NaN", "1", "prompt", "\u2028"}
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		text := func() (s string) {
			for range random.IntN(8) {
				s += pieces[random.IntN(len(pieces))]
			}
			return s + "x" + pieces[random.IntN(len(pieces))]
		}
		var rows []tableRow
		for _, id := range random.Perm(1 + random.IntN(14)) {
			rows = append(rows, tableRow{int64(id), text(), text(), text(), random.IntN(2) == 0})
		}
		digests := map[string][]string{}
		for name, saved := range containers(t, rows) {
			c := compile(t, folder(t, saved, files{"job.yaml": fmt.Sprintf("tasks: %q\nagent: {samples: %[1]q}", name)}))
			digests[c.Digest] = append(digests[c.Digest], name)
			equal(t, name+": rollouts", len(c.rollouts), len(rows))
			for i, r := range c.rollouts {
				equal(t, name, []string{r.Task.ID, r.Task.Prompt, r.Task.Score.Expected, r.Completion},
					[]string{fmt.Sprint(rows[i].ID), rows[i].Prompt, rows[i].Expected, rows[i].Completion})
			}
		}
		if len(digests) != 1 {
			t.Fatalf("seed %d: plans differ: %v", seed, digests)
		}
	}
}

func TestParquetAsPyarrowWritesIt(t *testing.T) {
	const python = "../.tools/venv/bin/python"
	if _, err := os.Stat(python); err != nil {
		t.Skip("pyarrow is not here; `make test` installs it")
	}
	dir := t.TempDir()
	if out, err := exec.Command(python, "testdata/write_tables.py", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	plan := func(path string) compiled {
		return compile(t, folder(t, files{"job.yaml": fmt.Sprintf("tasks: %q\nagent: nop", path)}))
	}
	want := plan(dir + "/rows.jsonl")
	paths, _ := filepath.Glob(dir + "/*.parquet")
	equal(t, "files", len(paths), 7)
	for _, path := range paths {
		got := plan(path)
		for i := 0; i < len(got.rollouts) && !t.Failed(); i++ {
			equal(t, path, got.rollouts[i].Task, want.rollouts[i].Task)
		}
		equal(t, path, got.Digest, want.Digest)
	}
}

func TestManyIDsStayApart(t *testing.T) {
	const count = 30_000 // enough for the table of ids to grow
	rows, samples := []string{"id,expected"}, []string{"id,completion"}
	for i := range count {
		rows, samples = append(rows, fmt.Sprintf("t%d,1", i)), append(samples, fmt.Sprintf("t%d,t%[1]d", count-1-i))
	}
	c := compile(t, folder(t, files{"job.yaml": "tasks: t\nagent: {samples: s}", "t": strings.Join(rows, "\n"), "s": strings.Join(samples, "\n")}))
	equal(t, "rollouts", len(c.rollouts), count)
	for _, r := range c.rollouts {
		if r.Completion != r.Task.ID {
			t.Fatalf("task %s got the sample of %s", r.Task.ID, r.Completion)
		}
	}
}
