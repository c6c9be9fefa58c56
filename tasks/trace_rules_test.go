package tasks_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

func TestCheckerHoldsProgramRules(t *testing.T) {
	digest := strings.Repeat("ab", 32)
	for _, test := range []struct {
		kind  string
		rules *tasks.ProgramRules
		valid bool
	}{
		{tasks.AgentCommand, &tasks.ProgramRules{Deny: []string{digest}}, true},
		{tasks.AgentCommand, &tasks.ProgramRules{}, false},
		{tasks.AgentCommand, &tasks.ProgramRules{Deny: []string{strings.ToUpper(digest)}}, false}, // it would match nothing
		{tasks.AgentCommand, &tasks.ProgramRules{Allow: []string{"curl"}}, false},
		{tasks.AgentOracle, &tasks.ProgramRules{Deny: []string{digest}}, false},
		{tasks.AgentOracle, nil, true},
	} {
		agent := tasks.Agent{Kind: test.kind, WallTime: time.Minute, Programs: test.rules, Untraced: true}
		if test.kind == tasks.AgentCommand {
			agent.Command = "true"
		}
		if err := new(tasks.Checker).Agent(&agent); (err == nil) != test.valid {
			t.Errorf("%s with %+v: got %v", test.kind, test.rules, err)
		}
	}
}
