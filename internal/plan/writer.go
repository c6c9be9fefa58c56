package plan

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// A chunk is closed once it reaches either bound.
const (
	maxChunkRows  = 2048
	maxChunkBytes = 1 << 20
)

// MaxSamples is how many rollouts a task may have: as many as there are seeds.
const MaxSamples = 1 << seedBits

// Span is consecutive rollouts of one task that differ only in sample and seed.
type Span struct {
	Count int64
	// Completion and Metadata, a JSON object, come from a row of samples.
	Completion, Metadata string
}

// Writer stores a plan as it is given, holding one chunk at a time.
type Writer struct {
	sink     blob.Sink
	manifest Manifest

	environments     []json.RawMessage
	seenEnvironments map[[sha256.Size]byte]bool
	environmentBytes int

	task        json.RawMessage // the task that spans are added to
	taskBytes   int             // as it is stored
	taskInChunk bool
	nextSample  int64

	chunk struct { // encodes as a chunkBody
		Tasks []json.RawMessage `json:"tasks"`
		Rows  []row             `json:"rows"`
	}
	chunkBytes int
}

// NewWriter starts a plan.
func NewWriter(sink blob.Sink, name string, seed int64, agent tasks.Agent) *Writer {
	return &Writer{
		sink:             sink,
		manifest:         Manifest{Version: version, Name: name, Seed: seed, Agent: agent, Isolation: tasks.IsolationNamespace},
		seenEnvironments: map[[sha256.Size]byte]bool{},
	}
}

// AddTask makes task the one that later spans belong to.
func (w *Writer) AddTask(task tasks.Task) error {
	body, err := jsonio.Marshal(&task)
	if err != nil {
		return fmt.Errorf("encode task %q: %w", task.ID, err)
	}
	environment, err := jsonio.Marshal(&task.Environment)
	if err != nil {
		return fmt.Errorf("encode task %q: %w", task.ID, err)
	}
	if key := sha256.Sum256(environment); !w.seenEnvironments[key] {
		w.seenEnvironments[key] = true
		w.environments = append(w.environments, environment)
		w.environmentBytes += len(environment)
	}
	if !w.manifest.Isolation.Satisfies(task.Environment.Isolation) {
		w.manifest.Isolation = task.Environment.Isolation
	}
	w.manifest.Tasks++
	w.task, w.taskBytes, w.taskInChunk, w.nextSample = body, jsonio.EscapedSize(body), false, 0
	return nil
}

// EnvironmentBytes is the size of the distinct environments so far, which are all held until Close.
func (w *Writer) EnvironmentBytes() int { return w.environmentBytes }

// AddSpan adds rollouts of the latest task. Its samples are numbered in the order added.
func (w *Writer) AddSpan(ctx context.Context, span Span) error {
	if w.task == nil {
		return errors.New("plan: a span came before any task")
	}
	if span.Count < 1 || span.Count > MaxSamples-w.nextSample {
		return fmt.Errorf("plan: a task has from 1 to %d rollouts", int64(MaxSamples))
	}
	if !w.taskInChunk {
		w.chunk.Tasks = append(w.chunk.Tasks, w.task)
		w.chunkBytes += w.taskBytes
		w.taskInChunk = true
	}
	w.chunk.Rows = append(w.chunk.Rows, row{
		First: w.manifest.Rollouts, Count: span.Count, Task: len(w.chunk.Tasks) - 1,
		Sample: w.nextSample, Completion: span.Completion, Metadata: span.Metadata,
	})
	w.chunkBytes += len(span.Completion) + len(span.Metadata)
	w.manifest.Rollouts += span.Count
	w.nextSample += span.Count
	// A large task earns a larger chunk, or it would be stored again for each of its rows.
	if len(w.chunk.Rows) >= maxChunkRows || w.chunkBytes >= max(maxChunkBytes, 2*w.taskBytes) {
		return w.flush(ctx)
	}
	return nil
}

// Close stores the manifest and returns it with its digest.
func (w *Writer) Close(ctx context.Context) (string, *Manifest, error) {
	err := w.flush(ctx)
	if err != nil {
		return "", nil, err
	}
	if w.manifest.Environments, err = w.put(ctx, w.environments); err != nil {
		return "", nil, err
	}
	manifest := w.manifest
	digest, err := w.put(ctx, manifest)
	if err != nil {
		return "", nil, err
	}
	return digest, &manifest, nil
}

func (w *Writer) flush(ctx context.Context) error {
	if len(w.chunk.Rows) == 0 {
		return nil
	}
	digest, err := w.put(ctx, w.chunk)
	if err != nil {
		return err
	}
	w.manifest.Chunks = append(w.manifest.Chunks, Chunk{First: w.chunk.Rows[0].First, Blob: digest})
	w.chunk.Tasks, w.chunk.Rows, w.chunkBytes, w.taskInChunk = nil, nil, 0, false
	return nil
}

func (w *Writer) put(ctx context.Context, value any) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	encoded, encoding := io.Pipe()
	var encoder sync.WaitGroup
	encoder.Go(func() { _ = encoding.CloseWithError(jsonio.EncodeEscaped(encoding, value)) })
	digest, _, err := w.sink.Put(ctx, encoded)
	_ = encoded.Close()
	encoder.Wait()
	if err != nil {
		return "", fmt.Errorf("store the plan: %w", err)
	}
	return digest, nil
}
