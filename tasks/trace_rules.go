package tasks

import "strings"

const maxProgramRules = 10_000

// ProgramRules say which executables an agent may run, by SHA-256 in hex.
// Deny beats Allow, and an empty Allow allows all the rest.
type ProgramRules struct {
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
}

var programDigest = matching(`(sha256:)?[0-9a-fA-F]{64}`, "the SHA-256 of an executable", "the 64 digits that sha256sum prints")

func programHash(v value) string {
	return strings.ToLower(strings.TrimPrefix(programDigest(v), "sha256:"))
}

func programRules(v value) *ProgramRules {
	var rules ProgramRules
	faults := v.d.faults
	set := v.object(keys{"allow": into(&rules.Allow, listOf(programHash)), "deny": into(&rules.Deny, listOf(programHash))})
	if v.d.faults > faults {
		return nil
	}
	if allow, ok := set["allow"]; ok && len(rules.Allow) == 0 {
		allow.fail("an empty list would let nothing run; list the programs, or remove allow")
	} else if n := len(rules.Allow) + len(rules.Deny); n == 0 || n > maxProgramRules {
		v.fail("there are %d digests; list from 1 to %d, under allow or deny", n, maxProgramRules)
	}
	return &rules
}

func (c *Checker) programs(a *Agent) {
	if a.Programs == nil {
		return
	}
	if n := len(a.Programs.Allow) + len(a.Programs.Deny); n == 0 || n > maxProgramRules {
		c.fail("agent.programs", "there are %d digests; list from 1 to %d", n, maxProgramRules)
		return
	}
	if a.Kind == AgentModel && a.Model != nil && len(a.Model.ToolsFor(true)) == 0 {
		c.fail("agent.programs", "only a command or a model with tools takes programs")
	}
	for _, digest := range a.Programs.Allow {
		c.settled("agent.programs.allow", digest, programHash)
	}
	for _, digest := range a.Programs.Deny {
		c.settled("agent.programs.deny", digest, programHash)
	}
}
