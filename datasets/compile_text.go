package datasets

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/tasks"
)

// maxSentText bounds a job that a server parses, since its YAML tree is many times larger.
const maxSentText = 4 << 20

var errOnServer = errors.New("a server reads no files for a job; write the content in the job itself, or send the job and its files with `rollfarm submit`")

// CompileText compiles the text of a job that came from elsewhere, so it refuses
// all that names a file of this host. name is for messages. Errors are as for Compile.
func CompileText(ctx context.Context, name string, source []byte, blobs blob.Sink) (Compiled, error) {
	at := tasks.Position{File: name}
	if len(source) > maxSentText {
		return Compiled{}, at.Errorf("it is larger than %d MiB; send it with `rollfarm submit`", maxSentText>>20)
	}
	text, err := io.ReadAll(toUTF8(bufio.NewReader(bytes.NewReader(source))))
	if err != nil {
		return Compiled{}, at.Errorf("%v", err)
	}
	if err := tasks.CheckCost(name, text, budget.MaxValues(int64(len(text)))); err != nil {
		return Compiled{}, err
	}
	// With a dataset and samples refused, the compiler asks this store for nothing.
	store := newLocalStore(ctx, name, blobs)
	job, err := tasks.ParseJob(name, text, closedStore{})
	if err != nil {
		return Compiled{}, err
	}
	if job.Dataset != nil {
		err = job.Dataset.At.Errorf("%v", errOnServer)
	}
	if job.Samples != nil {
		err = errors.Join(err, job.Samples.At.Errorf("%v", errOnServer))
	}
	if err != nil {
		return Compiled{}, err
	}
	return compileJob(ctx, job, source, store)
}

// closedStore is the tasks.Store of a job that may name no file.
type closedStore struct{}

func (closedStore) Files(string, bool) ([]tasks.File, error) { return nil, errOnServer }
func (closedStore) Text(string) (string, error)              { return "", errOnServer }
func (closedStore) Formats() []string                        { return formatNames() }

func (closedStore) Image(tasks.LocalImage) (tasks.Image, error) {
	return tasks.Image{}, errOnServer
}
