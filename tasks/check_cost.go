package tasks

import (
	"cmp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Bounds on YAML that a server compiles, with aliases and defaults written out in each task.
const (
	maxSentTasks      = 20_000
	maxSentNodes      = 500_000
	maxSentBytes      = 64 << 20
	maxRewrittenBytes = 16 << 20
	// spareBytes, plus twice the text's size, bounds each part that is in memory at once: one task, the keys
	// around the tasks, and all tasks' metadata and environments.
	spareBytes = 2 << 20
)

const sendItCompiled = "send it with `rollfarm submit` or `rollfarm taskset`"

// CheckCost refuses the text of a job that is small, but would take a server much time or memory to compile.
// maxValues bounds the values and keys of the text, and of any one task.
func CheckCost(file string, text []byte, maxValues int64) error {
	_, _, err := parseSent(file, text, maxValues)
	return err
}

// parseSent takes a job or a list of tasks. It leaves their other faults to their readers.
func parseSent(file string, text []byte, maxValues int64) (_ value, whole cost, err error) {
	at := Position{File: file}
	if countValues(text) > maxValues {
		return value{}, whole, at.Errorf("it has more than %d values, keys and comments; %s", maxValues,
			sendItCompiled)
	}
	root, err := parseDocument(file, text)
	if err != nil {
		return value{}, whole, err
	}
	job := value{d: new(decoder), at: at}.child(root, "")
	all := cost{nodes: maxSentNodes, bytes: maxSentBytes}
	part := cost{nodes: maxValues, bytes: 2*int64(len(text)) + spareBytes}
	if whole.add(root, "", false); whole.over(all) {
		return value{}, whole, tooCostly(job, "it", all)
	}
	return value{d: new(decoder), at: at}.child(root, ""), whole, checkTaskCosts(job, all, part)
}

func checkTaskCosts(job value, all, part cost) error {
	var around, shared, total, kept cost
	list := job.items()
	for _, e := range job.entries() {
		if e.name == "tasks" {
			list = e.value.items()
		} else if e.name == "environment" || e.name == "score" || e.name == "overrides" {
			shared.add(e.value.node, e.name, false)
		} else if !strings.HasPrefix(e.name, anchorPrefix) {
			around.add(e.value.node, e.name, false)
		}
	}
	if around.over(part) {
		return tooCostly(job, "what lies outside its tasks", part)
	} else if len(list) > maxSentTasks {
		return job.at.Errorf("it has more than %d tasks; %s", maxSentTasks, sendItCompiled)
	}
	for _, item := range list {
		var own cost
		own.add(item.node, "", false)
		copies := max(1, own.scorers, shared.scorers)
		task := cost{nodes: own.copied(copies).nodes + shared.copied(copies).nodes,
			bytes: own.copied(copies).bytes + shared.copied(copies).bytes}
		total.nodes, total.bytes = total.nodes+task.nodes, total.bytes+task.bytes
		if kept.bytes += own.metadataBytes + own.environmentBytes; own.environmentBytes > 0 {
			kept.bytes += shared.environmentBytes
		}
		switch {
		case task.over(part):
			return tooCostly(item, "this task", part)
		case kept.over(part):
			return tooCostly(item, "what its tasks have of metadata and environments", part)
		case total.over(all):
			return tooCostly(item, "it", all)
		}
	}
	return nil
}

func tooCostly(v value, what string, limit cost) error {
	return v.at.Errorf("with its aliases and defaults written out, %s passes %d values or %d MiB; %s", what,
		limit.nodes, limit.bytes>>20, sendItCompiled)
}

// cost counts a tree, and its bytes as JSON.
type cost struct {
	nodes, bytes                    int64
	metadataBytes, environmentBytes int64
	// scorers is the length of the longest list of them. Each gets its own copy of the keys around the list.
	scorers int64
	// lentNodes and lentBytes are those of the scores that are no list.
	lentNodes, lentBytes int64
}

func (c *cost) over(limit cost) bool { return c.nodes > limit.nodes || c.bytes > limit.bytes }

func (c *cost) copied(scorers int64) cost {
	return cost{nodes: c.nodes + (scorers-1)*c.lentNodes, bytes: c.bytes + (scorers-1)*c.lentBytes}
}

func (c *cost) add(node *yaml.Node, key string, inMetadata bool) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if c.bytes > maxSentBytes {
		return
	}
	before := *c
	c.nodes, c.bytes = c.nodes+1, c.bytes+sizeInJSON(node.Value, inMetadata)
	for i, child := range node.Content {
		childKey := ""
		if node.Kind == yaml.MappingNode && i%2 == 1 {
			name := node.Content[i-1]
			childKey = cmp.Or(name.Alias, name).Value
		}
		c.add(child, childKey, inMetadata || childKey == "metadata")
	}
	switch n, isList := int64(len(node.Content)), node.Kind == yaml.SequenceNode; {
	case key == "metadata":
		c.metadataBytes = before.metadataBytes + c.bytes - before.bytes
	case inMetadata:
	case key == "environment":
		c.environmentBytes = before.environmentBytes + c.bytes - before.bytes
	case key == "score" && isList:
		c.scorers = max(c.scorers, n)
	case key == "score":
		c.lentNodes, c.lentBytes = before.lentNodes+c.nodes-before.nodes, before.lentBytes+c.bytes-before.bytes
	case key == "allow" && isList:
		c.nodes += n * n / 16 // each of a task's is compared with each of the job's
	}
}

// sizeInJSON leaves out the escapes of two bytes. Metadata is held as json.Marshal writes it, with more of six.
func sizeInJSON(text string, inMetadata bool) int64 {
	size := int64(len(text))
	for _, b := range []byte(text) {
		if b < ' ' && b != '\n' && b != '\t' && b != '\r' || inMetadata && (b == '<' || b == '>' || b == '&') {
			size += int64(len(`u0000`))
		}
	}
	return size
}
