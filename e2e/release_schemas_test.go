package e2e

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// comparison finds what would break a program that was written against the older of two documents.
type comparison struct {
	was, is object
	visited map[string]bool
	breaks  []string
}

// A schema of what programs send may only widen, and one of what they receive may only narrow.
const sent, received = true, false

func inputBreaks(was, is object) []string {
	c := &comparison{was: was, is: is, visited: map[string]bool{}}
	c.schemas("", was, is, sent)
	return c.breaks
}

func apiBreaks(was, is object) []string {
	c := &comparison{was: was, is: is, visited: map[string]bool{}}
	for path := range at(was, "paths") {
		for method := range at(was, "paths", path) {
			c.operations(method+" "+path, at(was, "paths", path, method), at(is, "paths", path, method))
		}
	}
	return c.breaks
}

// at returns the object that the keys lead to, or nil.
func at(value any, keys ...string) object {
	found, _ := value.(object)
	for _, key := range keys {
		found, _ = found[key].(object)
	}
	return found
}

func listed(value any) []any {
	if list, ok := value.([]any); ok || value == nil {
		return list
	}
	return []any{value}
}

func (c *comparison) report(where, format string, args ...any) {
	c.breaks = append(c.breaks, where+": "+fmt.Sprintf(format, args...))
}

func (c *comparison) operations(where string, was, is object) {
	if is == nil {
		c.report(where, "it is gone")
		return
	}
	c.schemas(where, parametersOf(was), parametersOf(is), sent)
	for media := range at(was, "requestBody", "content") {
		c.schemas(where+" "+media, at(was, "requestBody", "content", media, "schema"), at(is, "requestBody", "content", media, "schema"), sent)
	}
	for status := range at(was, "responses") {
		if at(is, "responses", status) == nil {
			c.report(where, "it no longer answers %s", status)
		}
		for media := range at(was, "responses", status, "content") {
			keys := []string{"responses", status, "content", media, "schema"}
			c.schemas(where+" "+status, at(was, keys...), at(is, keys...), received)
		}
	}
}

// parametersOf describes an operation's parameters as one object.
func parametersOf(operation object) object {
	properties, required := object{}, []any{}
	for _, parameter := range listed(operation["parameters"]) {
		p := at(parameter)
		name := fmt.Sprint(p["name"], " in ", p["in"])
		if properties[name] = p["schema"]; p["required"] == true {
			required = append(required, name)
		}
	}
	return object{"properties": properties, "required": required}
}

func (c *comparison) schemas(where string, was, is object, direction bool) {
	if was == nil {
		return
	} else if is == nil {
		c.report(where, "it is gone")
		return
	}
	if ref, ok := was["$ref"].(string); ok {
		visit := fmt.Sprint(ref, is, direction)
		if c.visited[visit] {
			return
		}
		c.visited[visit], was = true, at(c.was, strings.Split(ref, "/")[1:]...)
	}
	if ref, ok := is["$ref"].(string); ok {
		is = at(c.is, strings.Split(ref, "/")[1:]...)
	}
	c.constraints(where, was, is, direction)
	for name := range at(was, "properties") {
		c.schemas(where+"."+name, at(was, "properties", name), at(is, "properties", name), direction)
	}
	for _, key := range []string{"items", "additionalProperties", "then"} {
		// Input that is no longer described is free, unless it is forbidden.
		if at(is, key) != nil || direction == received || is[key] == false {
			c.schemas(where+"[]", at(was, key), at(is, key), direction)
		}
	}
	for _, key := range []string{"oneOf", "anyOf"} {
		for i, form := range listed(was[key]) {
			now := append(listed(is[key]), make([]any, i+1)...)[i]
			c.schemas(fmt.Sprintf("%s(%d)", where, i), at(form), at(now), direction)
		}
	}
}

func (c *comparison) constraints(where string, was, is object, direction bool) {
	within := func(key string, small, large object) {
		for _, member := range listed(small[key]) {
			if !slices.Contains(listed(large[key]), member) {
				c.report(where, "%s was %v and is %v", key, was[key], is[key])
				return
			}
		}
	}
	if direction == received { // an enum may grow
		if within("type", is, was); was["type"] != nil && is["type"] == nil {
			c.report(where, "it has no type any more")
		}
		within("required", was, is)
		return
	}
	within("required", is, was)
	for _, key := range []string{"type", "enum"} {
		if is[key] != nil && was[key] == nil {
			c.report(where, "%s is now %v", key, is[key])
		} else if is[key] != nil {
			within(key, was, is)
		}
	}
	for key, value := range is {
		now, isNumber := value.(float64)
		before, had := was[key].(float64)
		tighter := strings.HasPrefix(key, "max") && (!had || now < before) || strings.HasPrefix(key, "min") && (!had || now > before)
		if isNumber && tighter || key == "pattern" && value != was[key] {
			c.report(where, "%s was %v and is %v", key, was[key], value)
		}
	}
	if was["default"] != nil && !reflect.DeepEqual(was["default"], is["default"]) {
		c.report(where, "the default was %v and is %v", was["default"], is["default"])
	}
}
