package scoring

import (
	"context"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/scoring/complaint"
	"github.com/rollfarm/rollfarm/scoring/testlog"
	"github.com/rollfarm/rollfarm/tasks"
)

// inquiry grades one piece of work, and decides by controls whose fault a failure is.
// What the agent's code prints can call for a control, but never decides the blame.
type inquiry struct {
	Request
	score tasks.Score
	try   trial
	// stripped is work without the code that the agent is to mend, or nil.
	stripped *Work

	agent result
	// fresh keeps remembered controls out, since the network may have changed since they ran.
	fresh bool
	// key names the task, snapshot and seed. It is empty until a control is needed.
	key string
}

func (q *inquiry) grade(ctx context.Context) (_ Grade, err error) {
	before := q.requests()
	if q.agent, err = q.try.run(ctx, q.Request, q.score, q.Work); err != nil {
		return Grade{}, err
	}
	q.fresh = q.agent.troubled() && q.requests() > before
	grade := q.agent.Grade
	if grade.Reward != 0 {
		return q.settleDoubts(ctx)
	}
	if d := q.agent.death; d != nil {
		grade.Output = withNotes(grade.Output, "the grader gave no verdict on the agent's work: "+d.reason)
	}
	return grade, q.excuse(ctx)
}

// excuse returns a *TaskError if controls show that the agent's 0 is the task's fault.
func (q *inquiry) excuse(ctx context.Context) error {
	if !q.agent.troubled() && q.TrustSolution {
		return nil
	}
	if q.Reference != nil {
		if decided, err := q.askSolution(ctx); decided || err != nil {
			return err
		}
	}
	if !q.agent.troubled() {
		return nil
	}
	untouched, err := q.untouched(ctx)
	switch {
	case err != nil:
		return err
	case !untouched.troubled() && q.Reference == nil:
		if err := q.askPassingTests(ctx, untouched); err != nil {
			return err
		}
		return q.askOtherBranch(ctx)
	case !untouched.troubled(), untouched.obstacle.agents, q.supplied(untouched.obstacle):
		return nil
	case q.agent.death == nil && !q.agent.obstacle.is(untouched.obstacle):
		return nil // the agent got past it, and then failed
	}
	if sound, err := q.stopsByDesign(ctx, untouched); sound || err != nil {
		return err
	}
	advice := ""
	if q.Reference == nil {
		advice = "; mend the grader, or if it stops only for want of the agent's work, give the task a `solution`"
	}
	return taskFault("the grader gives no verdict, even on untouched state", untouched, advice)
}

// askSolution lets the task's solution decide, if it can.
func (q *inquiry) askSolution(ctx context.Context) (decided bool, err error) {
	solved, err := q.solution(ctx)
	switch {
	case err != nil:
		return false, err
	case solved.death != nil && q.agent.endsLike(solved):
		return true, taskFault("the grader gives no verdict, even on the task's own solution", solved, "; mend the grader")
	case solved.death != nil:
		return false, nil
	case solved.Reward != 0, q.TrustSolution && !solved.troubled():
		return true, nil
	case q.TrustSolution:
		return false, nil
	}
	// A solution that earns nothing may be the wrong one for a grader that works.
	for _, control := range []func(context.Context) (result, error){q.untouched, q.quotedSolution} {
		if o, err := control(ctx); err != nil || o.Reward != 0 {
			return true, err
		}
	}
	fault := taskFault("the task's own solution earns 0", solved, "; mend the solution, the tests or the environment")
	fault.unsolved = !solved.obstacle.blocksEveryAgent()
	return true, fault
}

// askPassingTests finds a grader that dies only on success, in a task that has no solution to show it.
func (q *inquiry) askPassingTests(ctx context.Context, untouched result) error {
	if !testlog.ShowsFailure(untouched.Output) || q.agent.death != nil && q.agent.death.violent {
		return nil
	}
	const name = "passing tests"
	score := withPassingTests(q.score)
	passing, err := q.control(ctx, name, score, Work{})
	switch {
	case err != nil, passing.obstacle.agents, !q.agent.endsLike(passing):
		return err
	case passing.obstacle.problem == "" && ordinaryFailure(passing.code) && ordinaryFailure(untouched.code):
		return nil // this grader says no by its exit status, and has a further check after its tests
	case passing.obstacle.isProgramToSupply():
		if underTest, err := q.testsProgram(ctx, name, score, passing.obstacle.supply[0]); underTest || err != nil {
			return err
		}
	}
	return taskFault("the grader gives no verdict once its tests pass", passing, "; mend the grader")
}

// askOtherBranch is askPassingTests for a grader whose check is a shell's `if`.
func (q *inquiry) askOtherBranch(ctx context.Context) error {
	score, changed := withConditionsMet(q.score)
	// Anything less may be the branch in which the grader says no.
	broken := func(o result) bool { return o.obstacle.blocksEveryAgent() || o.death != nil && o.death.badReward }
	if !changed || !broken(q.agent) {
		return nil
	}
	met, err := q.control(ctx, "conditions met", score, Work{})
	if err != nil || !broken(met) || !q.agent.endsLike(met) {
		return err
	}
	return taskFault("the grader gives no verdict once its check passes", met, "; mend the grader")
}

// stopsByDesign reports whether a grader stops on untouched state only because the agent's work is missing.
func (q *inquiry) stopsByDesign(ctx context.Context, untouched result) (bool, error) {
	obstacle := untouched.obstacle
	switch {
	case untouched.death != nil && untouched.death.violent:
		if q.stripped == nil {
			return false, nil
		}
		stripped, err := q.control(ctx, "stripped", q.score, *q.stripped)
		return !stripped.troubled() || stripped.obstacle.agents || len(stripped.obstacle.supply) > 0, err
	case obstacle.isProgramToSupply():
		return q.testsProgram(ctx, "untouched", q.score, obstacle.supply[0])
	case obstacle.kind == complaint.NoModule && len(obstacle.supply) > 0 && !q.Work.Changes.HoldsWork():
		// If the tests use the module, it may be the one to write, and doing nothing must not earn a null.
		o, err := q.control(ctx, "empty module", withEmptyProgram(q.score, obstacle.supply[0]), Work{})
		return strings.Contains(o.Output, "' from '"+obstacle.name+"'") ||
			strings.Contains(o.Output, "module '"+obstacle.name+"' has no attribute"), err
	case obstacle.kind == complaint.NoName && strings.Contains(obstacle.problem, "/lib/python"):
		return false, nil // the name is missing from a library
	case (obstacle.problem == "" || obstacle.kind == complaint.NoName) && ordinaryFailure(untouched.code):
		score, changed := withoutStops(q.score)
		if !changed {
			return false, nil
		}
		o, err := q.control(ctx, "without stops", score, Work{})
		if err != nil || o.troubled() && !o.obstacle.agents {
			return false, err
		}
		// If it now passes untouched state, the command that stopped it was its test.
		sameStop := q.agent.endsLike(untouched) && lastLine(q.agent.Output) == lastLine(untouched.Output)
		return passes(o) || !sameStop || !q.agentPassesUnder(ctx, score), ctx.Err()
	}
	return false, nil
}

// testsProgram reports whether the program that a control of score found missing is one that the grader tests.
// An empty program is no work. If that is all that the grader needs, the missing one was its own.
func (q *inquiry) testsProgram(ctx context.Context, control string, score tasks.Score, program string) (bool, error) {
	o, err := q.control(ctx, control+", empty program", withEmptyProgram(score, program), Work{})
	wroteNoReward := o.death != nil && o.code == 0 && !o.death.violent
	if err != nil || o.Reward >= 1 || wroteNoReward || o.obstacle.blocksEveryAgent() {
		return false, err
	}
	return !q.agentPassesUnder(ctx, withEmptyProgram(q.score, program)), ctx.Err()
}

// agentPassesUnder reports whether the agent's work passes once the grader is helped past its stop.
// An error counts as a no, since the work may have caused it to earn a null or a second try.
func (q *inquiry) agentPassesUnder(ctx context.Context, score tasks.Score) bool {
	work := Work{Completion: q.Work.Completion, Changes: q.Work.Changes}
	if work.Changes == nil && work.Completion == "" || work.Changes != nil && !work.Changes.Complete() {
		return false
	}
	o, err := q.try.run(ctx, q.Request, score, work)
	return err == nil && passes(o)
}

// passes leaves out a reward that is written whatever the tests did.
func passes(o result) bool { return o.Reward >= 1 && !testlog.ShowsFailure(o.Output) }

// supplied reports whether the agent wrote what a control found missing.
func (q *inquiry) supplied(o obstacle) bool {
	return q.Work.Changes != nil && slices.ContainsFunc(o.supply, func(name string) bool {
		_, found := q.Work.Changes.Lookup(name)
		return found
	})
}

func taskFault(finding string, control result, advice string) *TaskError {
	return &TaskError{Reason: finding + ": " + control.explanation() + advice, Output: control.Output}
}
