package datasets

import (
	"bytes"

	"github.com/rollfarm/rollfarm/tasks"
)

var replies = sideTable[recordingRow]{
	folder:    "_replies",
	has:       func(r *tasks.Result) bool { return r.Recording != nil },
	row:       toRecordingRow,
	rolloutID: func(r *recordingRow) string { return r.RolloutID },
	attach:    func(r *recordingRow, to *tasks.Result) { to.Recording = r.recording() },
}

// recordingRow is the Parquet schema of a rollout's recorded replies.
type recordingRow struct {
	JobID     string     `parquet:"job_id,dict"`
	RolloutID string     `parquet:"rollout_id"`
	TaskID    string     `parquet:"task_id"`
	Sample    int64      `parquet:"sample"`
	Truncated bool       `parquet:"truncated"`
	Replies   []replyRow `parquet:"replies,list"`
}

type replyRow struct {
	Request string      `parquet:"request"`
	Method  string      `parquet:"method"`
	To      string      `parquet:"destination"`
	Status  int64       `parquet:"status"`
	Headers []headerRow `parquet:"headers,list"`
	Body    []byte      `parquet:"body"`
	Broken  bool        `parquet:"broken"`
	Missing string      `parquet:"missing,optional"`
}

type headerRow struct {
	Name  string `parquet:"name"`
	Value string `parquet:"value"`
}

func toRecordingRow(r *tasks.Result) (recordingRow, int) {
	size := 0
	text := func(s string) string {
		size += 16 + len(s)
		return validText(s)
	}
	out := recordingRow{JobID: text(r.JobID), RolloutID: text(r.RolloutID), TaskID: text(r.TaskID), Sample: r.Sample, Truncated: r.Recording.Truncated}
	for _, reply := range r.Recording.Replies {
		row := replyRow{
			Request: text(reply.Request), Method: text(reply.Method), To: text(reply.To),
			Status: reply.Status, Body: reply.Body, Broken: reply.Broken, Missing: text(reply.Missing),
		}
		for _, h := range reply.Headers {
			row.Headers = append(row.Headers, headerRow{text(h.Name), text(h.Value)})
		}
		out.Replies, size = append(out.Replies, row), size+len(reply.Body)
	}
	return out, size
}

func (r *recordingRow) recording() *tasks.Recording {
	out := &tasks.Recording{Truncated: r.Truncated}
	for _, row := range r.Replies {
		reply := tasks.Reply{
			Request: row.Request, Method: row.Method, To: row.To,
			Status: row.Status, Body: bytes.Clone(row.Body), Broken: row.Broken, Missing: row.Missing,
		}
		for _, h := range row.Headers {
			reply.Headers = append(reply.Headers, tasks.Header(h))
		}
		out.Replies = append(out.Replies, reply)
	}
	return out
}
