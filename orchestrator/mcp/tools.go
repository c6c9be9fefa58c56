package mcp

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/rollfarm/rollfarm/internal/jsonio"
)

const instructions = `An environment is an isolated Linux machine of your own. Create one, run commands in it, and destroy it when you are done. ` +
	`Take a snapshot before a risky step, and restore it to undo that step. Fork an environment to try several approaches side by side.`

func newServer(sessionOf func(context.Context) *session) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "rollfarm", Version: "1"}, &sdk.ServerOptions{Instructions: instructions})
	t := toolbox{server, sessionOf}
	reads := &sdk.ToolAnnotations{ReadOnlyHint: true}
	adds := &sdk.ToolAnnotations{DestructiveHint: new(false)}

	add(t, "environment_create", adds, (*session).create,
		"Start an isolated Linux environment, and return its id. With no arguments it is Debian with bash, python3 and pytest, and no network. "+
			"The first use of an image may take minutes. An environment ends after long disuse; destroy it when you are done.")
	add(t, "environment_execute", nil, (*session).execute,
		"Run a bash command in an environment, and return its exit code and output. Each call is a new shell: files and running processes stay, "+
			"but cd and export do not. Start a server with `command > log 2>&1 &`. Of long output only the start and the end are returned.")
	add(t, "environment_snapshot", adds, (*session).snapshot,
		"Save an environment's present state, and return the snapshot's id, for environment_restore or environment_create. "+
			"`carries` is `memory` if running processes are saved too, and `files` if only files are.")
	add(t, "environment_restore", nil, (*session).restore,
		"Take an environment back to a snapshot. It keeps its id, and all that happened in it since is lost.")
	add(t, "environment_fork", adds, (*session).fork,
		"Copy an environment as it is now into new ones that are independent of it and of each other. "+
			"`carries` is `memory` if running processes go on in the copies, and `files` if only files are copied.")
	add(t, "environment_destroy", &sdk.ToolAnnotations{IdempotentHint: true}, (*session).destroy,
		"End an environment, with all its processes and files. Its snapshots and forks stay.")
	add(t, "environment_list", reads, (*session).list, "List your environments, the newest last.")
	add(t, "environment_read_file", reads, (*session).readFile,
		"Read a file in an environment, up to 32 KiB at a time. If `next_offset` is given, pass it as `offset` to read on. What is not text comes in base64.")
	add(t, "environment_write_file", &sdk.ToolAnnotations{IdempotentHint: true}, (*session).writeFile,
		"Create or replace a file in an environment. Missing parent directories are made.")
	add(t, "environment_list_files", reads, (*session).listFiles, "List up to 500 entries of one directory in an environment.")
	return server
}

type toolbox struct {
	server    *sdk.Server
	sessionOf func(context.Context) *session
}

// add makes a tool of a method. Its error reaches the model as the tool's result.
func add[In, Out any](t toolbox, name string, hints *sdk.ToolAnnotations, method func(*session, context.Context, In) (Out, error), description string) {
	input := plainSchema[In]()
	output, err := jsonschema.For[Out](nil)
	resolved, unresolved := input.Resolve(nil)
	if err = cmp.Or(err, unresolved); err != nil {
		panic(err) // the types are ours
	}
	call := func(ctx context.Context, arguments json.RawMessage) (json.RawMessage, error) {
		var in In
		if err := decodeArguments(arguments, resolved, &in); err != nil {
			return nil, fmt.Errorf(`validating "arguments": %.1000s`, err.Error())
		}
		out, err := method(t.sessionOf(ctx), ctx, in)
		if err != nil {
			return nil, err
		}
		return jsonio.Marshal(out)
	}
	tool := &sdk.Tool{Name: name, Description: description, Annotations: hints, InputSchema: input,
		OutputSchema: output}
	t.server.AddTool(tool, func(ctx context.Context, request *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		result := new(sdk.CallToolResult)
		if out, err := call(ctx, request.Params.Arguments); err != nil {
			result.SetError(err)
		} else {
			result.StructuredContent, result.Content = out, []sdk.Content{&sdk.TextContent{Text: string(out)}}
		}
		return result, nil
	})
}

// decodeArguments stands in for sdk.AddTool's, which holds several copies of them with six bytes for each '<'.
func decodeArguments(arguments json.RawMessage, schema *jsonschema.Resolved, into any) error {
	fields := map[string]any{}
	if len(arguments) > 0 {
		if err := json.Unmarshal(arguments, &fields); err != nil {
			return err
		}
	}
	if err := schema.Validate(fields); err != nil {
		return err
	}
	plain, err := jsonio.Marshal(fields) // in which 2.0 has become a whole number
	if err != nil {
		return err
	}
	return json.Unmarshal(plain, into)
}

// plainSchema gives each argument one type, since some models' APIs refuse a list of types.
func plainSchema[T any]() *jsonschema.Schema {
	schema, err := jsonschema.For[T](nil)
	if err != nil {
		panic(err) // the types are ours
	}
	if schema.Properties == nil {
		schema.Properties = map[string]*jsonschema.Schema{}
	}
	for _, property := range schema.Properties {
		if types := slices.DeleteFunc(property.Types, func(t string) bool { return t == "null" }); len(types) == 1 {
			property.Type, property.Types = types[0], nil
		}
	}
	return schema
}
