package datasets

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// harborNetwork is what a table of task.toml asks for. An empty Mode leaves it to a wider table.
type harborNetwork struct {
	Mode  string   `toml:"network_mode"`
	Hosts []string `toml:"allowed_hosts"`
}

// baseline is Harbor's network for an environment: public, unless it says otherwise.
func (e *harborEnvironment) baseline() harborNetwork {
	n := e.harborNetwork
	if n.Mode == "" && n.Hosts == nil && e.AllowInternet != nil && !*e.AllowInternet {
		n.Mode = "no-network"
	}
	n.Mode = cmp.Or(n.Mode, "public")
	return n
}

// network settles what one party gets, from the first of wishes that is set. A
// task never gets more than the job grants, and less only at the job's own word.
func (h *harborReader) network(who, jobKey string, grant tasks.Grant, wishes ...harborNetwork) tasks.Network {
	wish := wishes[slices.IndexFunc(wishes, func(n harborNetwork) bool { return n.Mode != "" || n.Hosts != nil })]
	wanted, what := []string{"*"}, "the public network (Harbor's default, unless network_mode says otherwise)"
	switch {
	case wish.Mode != "allowlist" && len(wish.Hosts) > 0 || wish.Mode == "":
		h.fail("allowed_hosts", `it needs network_mode = "allowlist" beside it; add that, or remove it`)
	case wish.Mode == "no-network":
		wanted = nil
	case wish.Mode == "allowlist":
		wanted, what = wish.Hosts, strings.Join(wish.Hosts, ", ")
	case wish.Mode != "public":
		h.fail("network_mode", "%.40q is no mode; %s", wish.Mode, tasks.Advise(wish.Mode, []string{"public", "no-network", "allowlist"}))
	}
	if grant.Overrides || grant.Given && (wish.Mode == "public" || len(grant.Allow) == 0) {
		return grant.Network
	}
	var allowed tasks.Network
	var missing []string
	for _, host := range wanted {
		destination, ok := tasks.ParseDestination(strings.TrimSpace(host))
		if !ok {
			h.fail("allowed_hosts", "%.100q is not a host, and ranges of addresses are not supported; name the hosts under the job's overrides.%s.network", host, jobKey)
			continue
		}
		covered := false
		for _, entry := range grant.Allow {
			// Harbor has no ports, so a grant of the host on one port answers the wish too.
			granted, _ := tasks.ParseDestination(entry)
			if narrowed := (tasks.Destination{Host: destination.Host, Port: granted.Port}); granted.Covers(narrowed) {
				allowed.Allow, covered = append(allowed.Allow, narrowed.String()), true
			}
		}
		if !covered {
			missing = append(missing, destination.String())
		}
	}
	if len(missing) > 0 && !h.ungranted {
		h.ungranted = true
		var quoted []string
		for _, host := range slices.Concat(grant.Allow, missing) {
			quoted = append(quoted, strconv.Quote(host))
		}
		h.fail("network_mode", "its %s wants %s, which the job does not grant; put `%s: {network: {allow: [%s]}}` in the job file, or `%[3]s: {network: none}` to run it without",
			who, what, jobKey, strings.Join(quoted, ", "))
	}
	slices.Sort(allowed.Allow)
	allowed.Allow = slices.Compact(allowed.Allow)
	return allowed
}

var harborTemplate = regexp.MustCompile(`^\$\{([^}:]+)(:-(.*))?\}$`)

// variables merges tables of env. Harbor fills ${NAME} from the host; we fill it
// from the job file alone, or any task could name a secret and have it stored.
func (h *harborReader) variables(key string, tables ...map[string]string) map[string]string {
	merged := map[string]string{}
	for _, table := range tables {
		maps.Copy(merged, table)
	}
	for _, name := range slices.Sorted(maps.Keys(merged)) {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(merged[name], "\x00") {
			h.fail(key, "%.40q cannot be set as a variable; remove it", name)
		}
		match := harborTemplate.FindStringSubmatch(merged[name])
		if match == nil {
			continue
		}
		value, given := h.job.Variables()[match[1]]
		if !given && match[2] == "" {
			h.fail(key+"."+name, "${%s} is never taken from this host's environment; put `environment: {env: {%[1]s: VALUE}}` in the job file, where the agent sees it too", match[1])
		} else if !given {
			value = match[3]
		}
		merged[name] = value
	}
	if len(merged) == 0 {
		return nil
	}
	return merged
}
