package datasets

import "github.com/rollfarm/rollfarm/tasks"

var traces = sideTable[traceRow]{
	folder:    "_traces",
	has:       func(r *tasks.Result) bool { return r.Trace != nil },
	row:       toTraceRow,
	rolloutID: func(r *traceRow) string { return r.RolloutID },
	attach:    func(r *traceRow, to *tasks.Result) { to.Trace = r.trace() },
}

// traceRow is the Parquet schema of a trace.
type traceRow struct {
	JobID     string       `parquet:"job_id,dict"`
	RolloutID string       `parquet:"rollout_id"`
	TaskID    string       `parquet:"task_id"`
	Sample    int64        `parquet:"sample"`
	Processes []processRow `parquet:"processes,list"`
	Files     []fileRow    `parquet:"files,list"`
	Requests  []requestRow `parquet:"requests,list"`
	Truncated bool         `parquet:"truncated"`
}

type processRow struct {
	ID      int64    `parquet:"id"`
	Parent  int64    `parquet:"parent"`
	Argv    []string `parquet:"argv,list"`
	Program string   `parquet:"program"`
	StartMS float64  `parquet:"start_ms"`
	EndMS   *float64 `parquet:"end_ms,optional"`
	Exit    *int64   `parquet:"exit,optional"`
	Denied  bool     `parquet:"denied"`
}

type fileRow struct {
	Path   string `parquet:"path"`
	Change string `parquet:"change"`
	Size   int64  `parquet:"size"`
	SHA256 string `parquet:"sha256,optional"`
	Diff   string `parquet:"diff,optional"`
}

type requestRow struct {
	TimeMS  float64 `parquet:"time_ms"`
	Method  string  `parquet:"method"`
	URL     string  `parquet:"url"`
	Allowed bool    `parquet:"allowed"`
	Status  int64   `parquet:"status,optional"`
}

func toTraceRow(r *tasks.Result) (traceRow, int) {
	size := 0
	text := func(s string) string {
		size += 16 + len(s)
		return validText(s)
	}
	out := traceRow{JobID: text(r.JobID), RolloutID: text(r.RolloutID), TaskID: text(r.TaskID), Sample: r.Sample, Truncated: r.Trace.Truncated}
	for _, p := range r.Trace.Processes {
		row := processRow(p)
		row.Program, row.Argv = text(p.Program), nil
		for _, word := range p.Argv {
			row.Argv = append(row.Argv, text(word))
		}
		out.Processes = append(out.Processes, row)
	}
	for _, f := range r.Trace.Files {
		out.Files = append(out.Files, fileRow{text(f.Path), text(f.Change), f.Size, text(f.SHA256), text(f.Diff)})
	}
	for _, q := range r.Trace.Requests {
		out.Requests = append(out.Requests, requestRow{q.TimeMS, text(q.Method), text(q.URL), q.Allowed, q.Status})
	}
	return out, size
}

func (r *traceRow) trace() *tasks.Trace {
	out := &tasks.Trace{Truncated: r.Truncated}
	for _, p := range r.Processes {
		p.Argv = append([]string(nil), p.Argv...)
		out.Processes = append(out.Processes, tasks.TraceProcess(p))
	}
	for _, f := range r.Files {
		out.Files = append(out.Files, tasks.TraceFile(f))
	}
	for _, q := range r.Requests {
		out.Requests = append(out.Requests, tasks.TraceRequest(q))
	}
	return out
}
