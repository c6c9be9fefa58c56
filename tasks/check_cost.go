package tasks

import (
	"cmp"

	"go.yaml.in/yaml/v3"
)

// Bounds on a job that a server compiles, with aliases and defaults written out in each task.
const (
	maxSentNodes = 1_000_000
	maxSentBytes = 64 << 20
)

// CheckCost refuses the text of a job that is small, but would take a server much time or memory to compile.
func CheckCost(file string, text []byte) error {
	root, err := parseDocument(file, text)
	if err != nil {
		return err
	}
	job := value{d: new(decoder), at: Position{File: file}}.child(root, "") // ParseJob reports its faults
	var total, shared cost
	if total.add(root, ""); total.tooMuch() {
		return tooCostly(job)
	}
	var list []value
	for _, e := range job.entries() {
		switch e.name {
		case "tasks":
			list = e.value.items()
		case "environment", "score", "overrides":
			shared.add(e.value.node, e.name)
		}
	}
	total = cost{}
	for _, item := range list {
		task := shared
		task.add(item.node, "")
		copies := max(1, task.scorers)
		total.nodes, total.bytes = total.nodes+copies*task.nodes, total.bytes+copies*task.bytes
		if total.tooMuch() {
			return tooCostly(item)
		}
	}
	return nil
}

func tooCostly(v value) error {
	return v.at.Errorf("with its aliases and defaults written out, the job passes %d values or %s; send it with `rollfarm submit`",
		maxSentNodes, formatSize(maxSentBytes))
}

// cost counts a tree. Each scorer of a list gets its own copy of the keys around the list.
type cost struct{ nodes, bytes, scorers int64 }

func (c *cost) tooMuch() bool { return c.nodes > maxSentNodes || c.bytes > maxSentBytes }

func (c *cost) add(node *yaml.Node, key string) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	c.nodes, c.bytes = c.nodes+1, c.bytes+int64(len(node.Value))
	if n := int64(len(node.Content)); node.Kind == yaml.SequenceNode && key == "score" {
		c.scorers = max(c.scorers, n)
	} else if node.Kind == yaml.SequenceNode && key == "allow" {
		c.nodes += n * n / 16 // each of a task's is compared with each of the job's
	}
	for i, child := range node.Content {
		key = ""
		if node.Kind == yaml.MappingNode && i%2 == 1 {
			name := node.Content[i-1]
			key = cmp.Or(name.Alias, name).Value
		}
		c.add(child, key)
	}
}
