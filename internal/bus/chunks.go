package bus

import (
	"context"
	"crypto/rand"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// chunkSize fits NATS's default payload limit even as base64, which is how
	// the server returns a single message.
	chunkSize = 512 << 10

	chunksHeader = "Rollfarm-Chunks"
)

// storeChunks stores all but the tail of a large message, and leaves that in msg for the caller to send last,
// so that no reader meets half of one. The chunks' subject is prefix and the id that chunksHeader then gives.
func storeChunks(ctx context.Context, js jetstream.JetStream, prefix string, msg *nats.Msg) error {
	if len(msg.Data) <= chunkSize {
		return nil
	}
	id := rand.Text()
	msg.Header.Set(chunksHeader, id)
	for ; len(msg.Data) > chunkSize; msg.Data = msg.Data[chunkSize:] {
		// The id keeps a chunk that is sent twice from being stored twice.
		if _, err := js.Publish(bounded(ctx), prefix+id, msg.Data[:chunkSize], jetstream.WithMsgID(id+strconv.Itoa(len(msg.Data)))); err != nil {
			return err
		}
	}
	return nil
}

// joinChunks returns a whole message, given its tail and the subject of its chunks, which is empty if it has none.
func joinChunks(ctx context.Context, stream jetstream.Stream, subject string, tail []byte) ([]byte, error) {
	if subject == "" {
		return tail, nil
	}
	var data []byte
	err := each(ctx, stream, subject, 0, func(msg *jetstream.RawStreamMsg) error {
		data = append(data, msg.Data...)
		return nil
	})
	return append(data, tail...), err
}
