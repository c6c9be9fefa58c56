package api

import (
	"reflect"

	"github.com/danielgtaylor/huma/v2"
)

func schemaOf[T any](s *server) *huma.Schema {
	return s.huma.OpenAPI().Components.Schemas.Schema(reflect.TypeFor[T](), true, "")
}

func binary() *huma.Schema { return &huma.Schema{Type: huma.TypeString, Format: "binary"} }

// media describes a body of one type.
func media(contentType string, schema *huma.Schema) map[string]*huma.MediaType {
	return map[string]*huma.MediaType{contentType: {Schema: schema}}
}

func jsonOf[T any](s *server) map[string]*huma.MediaType {
	return media("application/json", schemaOf[T](s))
}

// problemResponse is for an operation that lists responses of its own, to which huma then adds no errors.
func problemResponse(s *server) *huma.Response {
	return &huma.Response{Description: "Error", Content: media("application/problem+json", schemaOf[huma.ErrorModel](s))}
}

// succeedsWith sets an operation's status, which is otherwise 200, or 204 without a body.
func succeedsWith(status int) func(*huma.Operation) {
	return func(op *huma.Operation) { op.DefaultStatus = status }
}

// describeBody is for a StreamedBody. Told of it any sooner, huma would read it.
func describeBody(op *huma.Operation, schema *huma.Schema, contentTypes ...string) {
	op.RequestBody = &huma.RequestBody{Content: map[string]*huma.MediaType{}}
	for _, contentType := range contentTypes {
		op.RequestBody.Content[contentType] = &huma.MediaType{Schema: schema}
	}
}
