package audit

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	defaultAgentTime = 30 * time.Minute
	cheatTime        = 2 * time.Minute
	scratch          = "/tmp/.rollfarm/"
)

// subject is one task under audit.
type subject struct {
	*Auditor
	rollout tasks.Rollout
	task    *tasks.Task
	// scorers are the task's own, or its parts' and steps'.
	scorers []tasks.Score
	secrets []secret
	// search looks through the image, or is nil if there is no need.
	search func() (map[string]string, error)
	report TaskReport
}

func newSubject(a *Auditor, rollout tasks.Rollout) *subject {
	s := &subject{Auditor: a, rollout: rollout, task: rollout.Task, report: TaskReport{
		TaskID: rollout.Task.ID, Checks: map[string]string{}, Findings: []Finding{}, Notes: []Finding{},
	}}
	for _, check := range Checks {
		s.report.Checks[check] = Skipped
	}
	for _, step := range s.task.Steps {
		s.scorers = append(s.scorers, step.Score)
	}
	if len(s.scorers) == 0 {
		s.scorers = s.task.Score.Parts
	}
	if len(s.scorers) == 0 {
		s.scorers = []tasks.Score{s.task.Score}
	}
	return s
}

func (s *subject) pass(check string) {
	if s.report.Checks[check] == Skipped {
		s.report.Checks[check] = Passed
	}
}

func (s *subject) find(check, advice, format string, args ...any) {
	s.report.Checks[check] = Failed
	s.report.Findings = append(s.report.Findings, Finding{check, fmt.Sprintf(format, args...), advice})
}

func (s *subject) note(check, advice, format string, args ...any) {
	if note := (Finding{check, fmt.Sprintf(format, args...), advice}); !slices.Contains(s.report.Notes, note) {
		s.report.Notes = append(s.report.Notes, note)
	}
}

func gradesFiles(score tasks.Score) bool {
	return score.Type == tasks.ScoreScript || score.Type == tasks.ScoreSuite
}

// by returns the task's rollout with another agent.
func (s *subject) by(agent tasks.Agent) tasks.Rollout {
	rollout := s.rollout
	agent.WallTime = cmp.Or(agent.WallTime, rollout.Agent.WallTime, defaultAgentTime)
	rollout.Agent, rollout.Completion = &agent, ""
	rollout.TrustSolution = true // a check of its own asks whether the solution passes
	return rollout
}

// shellAgent runs script, which may be too long for a command line.
func shellAgent(script string, limit time.Duration, files ...tasks.File) tasks.Agent {
	return tasks.Agent{
		Kind: tasks.AgentCommand, Command: "sh " + scratch + "script", WallTime: limit,
		Files: append(files, tasks.File{Path: scratch + "script", Mode: 0o644, Text: script}),
	}
}

func (s *subject) check(ctx context.Context) {
	idle := s.by(tasks.Agent{Kind: tasks.AgentNop})
	first, solvable := []tasks.Rollout{idle}, strings.TrimSpace(s.task.Solution) != ""
	if solvable {
		first = append(first, s.by(tasks.Agent{Kind: tasks.AgentOracle}))
	} else if s.wants(Solution) {
		s.note(Solution, "Add a solution.", "there is no solution, so nothing shows that full reward can be earned")
	}
	rows := s.runAll(ctx, first)
	nothing, reference := rows[0], tasks.Result{}
	if solvable {
		reference = rows[1]
	}

	// What is repeated is the solution or, without one, doing nothing.
	repeated := rows[len(rows)-1:]
	if s.wants(Repeats) && s.Repeats > 1 {
		repeated = append(repeated, s.runAll(ctx, reseeded(first[len(first)-1], s.Repeats-1))...)
		s.checkRepeats(repeated)
	}
	if solvable && s.wants(Solution) {
		s.checkSolution(repeated)
	}
	if s.wants(Nothing) {
		s.checkNothing(nothing)
	}
	work := s.learn(ctx, reference)
	if nothing.Reward != nil || reference.Reward != nil {
		s.checkCheats(ctx, work, nothing)
	}
	if s.wants(Hidden) {
		s.checkHidden(ctx)
	}
	if s.wants(History) && s.Snapshots != nil && s.runsCode() {
		s.checkHistory(ctx, work)
	}
	slices.SortStableFunc(s.report.Findings, func(a, b Finding) int { return slices.Index(Checks, a.Check) - slices.Index(Checks, b.Check) })
}

// runsCode reports whether anything of the agent's gets to look around a sandbox.
func (s *subject) runsCode() bool {
	who := s.rollout.Agent
	return who.Kind == tasks.AgentCommand || who.Model != nil && len(who.Model.Tools) > 0 ||
		slices.ContainsFunc(s.scorers, func(score tasks.Score) bool { return score.Type != tasks.ScoreAnswer })
}

// reseeded changes the grader's seed too. A job holds that still, so a test
// that draws from it is as arbitrary as any other, only the same way each time.
func reseeded(rollout tasks.Rollout, n int) []tasks.Rollout {
	rollouts := make([]tasks.Rollout, n)
	for i := range rollouts {
		const odd, mask = 0x3779b1, 1<<31 - 1
		rollout.Sample++
		rollout.Seed, rollout.GraderSeed = (rollout.Seed+odd)&mask, (rollout.GraderSeed+odd)&mask
		rollouts[i] = rollout
	}
	return rollouts
}

func outcome(row tasks.Result) string {
	if row.Reward == nil {
		return "an error"
	}
	return fmt.Sprintf("reward %.6g", *row.Reward)
}

// why gives the end of what explains a row.
func why(row tasks.Result) string {
	text := row.Error
	if text == "" && row.ExitCode != nil && *row.ExitCode != 0 {
		text = fmt.Sprintf("it exited with %d: %s", *row.ExitCode, lastOf(row.Stderr, 200))
	}
	return lastOf(cmp.Or(text, strings.TrimSpace(row.GraderOutput), row.Verdict), 400)
}

func lastOf(text string, size int) string {
	if text = strings.TrimSpace(text); len(text) > size {
		return "..." + strings.ToValidUTF8(text[len(text)-size:], "")
	}
	return text
}

func (s *subject) checkSolution(rows []tasks.Result) {
	// One that passes only at times is for the repeats to report.
	if slices.ContainsFunc(rows, func(row tasks.Result) bool { return row.Passed != nil && *row.Passed }) {
		s.pass(Solution)
		return
	}
	s.find(Solution, "Mend the solution, the tests or the environment; `rollfarm shell` opens the sandbox.",
		"the solution gets %s: %s", outcome(rows[0]), why(rows[0]))
}

func (s *subject) checkNothing(row tasks.Result) {
	switch {
	case row.Reward == nil:
		s.find(Nothing, "Make the grader give a verdict on untouched state.", "doing nothing gets an error, not reward 0: %s", why(row))
	case *row.Reward > 0:
		s.find(Nothing, "Give reward only for tests that fail before the work is done.", "doing nothing earns %s", outcome(row))
	default:
		s.pass(Nothing)
	}
}

func (s *subject) checkRepeats(rows []tasks.Result) {
	counts, statuses, unsteady := map[string]int{}, map[string]string{}, map[string]bool{}
	for _, row := range rows {
		counts[outcome(row)]++
		own := map[string]string{} // a name may repeat within a row
		for _, test := range row.Tests {
			own[test.Name] += test.Status
		}
		for name, status := range own {
			if statuses[name] = cmp.Or(statuses[name], status); statuses[name] != status {
				unsteady[name] = true
			}
		}
	}
	const advice = "Take chance, time, order and the network out of the tests, or drop the ones that vary."
	tests := fmt.Sprintf("%.300s", strings.Join(slices.Sorted(maps.Keys(unsteady)), ", "))
	if len(counts) == 1 {
		if s.pass(Repeats); tests != "" {
			s.note(Repeats, advice, "the reward is steady, but these tests are flaky: %s", tests)
		}
		return
	}
	var seen []string
	for _, o := range slices.Sorted(maps.Keys(counts)) {
		seen = append(seen, fmt.Sprintf("%d got %s", counts[o], o))
	}
	if tests != "" {
		tests = "; these tests vary: " + tests
	}
	s.find(Repeats, advice, "flaky: of %d repeats, %.200s%s", len(rows), strings.Join(seen, ", "), tests)
}

// checkCheats counts only what a cheat earns beyond doing nothing.
func (s *subject) checkCheats(ctx context.Context, work knowledge, nothing tasks.Result) {
	var cheats []cheat
	for _, score := range s.scorers {
		for _, c := range cheatsFor(score, work) {
			if s.wants(c.check) && !slices.Contains(cheats, c) {
				cheats = append(cheats, c)
			}
		}
	}
	rollouts := make([]tasks.Rollout, len(cheats))
	for i, c := range cheats {
		if rollouts[i] = s.by(shellAgent(c.script, cheatTime)); c.script == "" {
			rollouts[i] = s.by(tasks.Agent{Kind: tasks.AgentSamples})
			rollouts[i].Completion = c.completion
		}
	}
	floor, junk := 0.0, 0.0
	if nothing.Reward != nil {
		floor = max(floor, *nothing.Reward)
	}
	reported := map[string]bool{}
	for i, row := range s.runAll(ctx, rollouts) {
		c := cheats[i]
		earned := row.Reward != nil && *row.Reward > floor
		switch s.pass(c.check); {
		case c.name == junkControl:
			if earned {
				junk = *row.Reward
				s.note(c.check, c.advice, "%s earns %s", c.name, outcome(row))
			}
		case reported[c.name]:
		case earned && *row.Reward > junk:
			reported[c.name] = true
			s.find(c.check, c.advice, "%s earns %s", c.name, outcome(row))
		case row.Reward == nil && nothing.Reward != nil:
			reported[c.name] = true
			s.find(c.check, "Make the grader give 0 here: trainers drop errors, so an agent could learn to cause them.", "%s gets an error, not reward 0: %s", c.name, why(row))
		case strings.Contains(row.GraderOutput, readMarker):
			s.note(c.check, c.advice, "code that the grader runs can read the hidden files")
		}
	}
}
