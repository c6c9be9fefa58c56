package tasks

import "slices"

func network(v value) (n Network) {
	if !v.isMapping() {
		if v.node.Value != "none" {
			v.fail("%s does not describe a network; write {allow: [example.org]} or none", v.found())
		}
		return n
	}
	v.object(keys{"allow": into(&n.Allow, listOf(allowed))})
	slices.Sort(n.Allow)
	n.Allow = slices.Compact(n.Allow)
	return n
}

func allowed(v value) string {
	s, isText := v.scalar()
	d, ok := ParseDestination(s)
	if isText && !ok {
		v.fail(`%s is not a destination; write a host name, "*.example.org", "*" or an address, with an optional :port and no scheme or path`, v.found())
	}
	v.d.destinations = append(v.d.destinations, d)
	return d.String()
}

func checkNarrower(d *decoder, at Position, task, job Network, jobKey string) {
	for _, entry := range task.Allow {
		wanted, _ := ParseDestination(entry)
		if !slices.ContainsFunc(job.Allow, func(entry string) bool {
			granted, _ := ParseDestination(entry)
			return granted.Covers(wanted)
		}) {
			d.fail(at, "the job does not allow %s, and a task may only narrow the network; add it to the job's %s", entry, jobKey)
		}
	}
}
