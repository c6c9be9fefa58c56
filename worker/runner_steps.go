package worker

import (
	"cmp"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
)

// turn is one run of the agent and its grading. A task without steps has one.
type turn struct {
	index int
	step  tasks.Step
	// task is as this turn sees it: with the step's prompt, solution and score, and all files so far.
	task *tasks.Task
	// files are those that are new in this turn.
	files  []tasks.File
	scorer scoring.Scorer
}

func turnsOf(task *tasks.Task) (turns []turn) {
	steps := task.Steps
	if len(steps) == 0 {
		steps = []tasks.Step{{Prompt: task.Prompt, Solution: task.Solution, SolutionFiles: task.SolutionFiles, Score: task.Score}}
	}
	files := task.Files
	if slices.ContainsFunc(steps, func(s tasks.Step) bool { return s.Score.Logs }) {
		files = slices.Concat(scoring.LogFolders(), files)
	}
	laid := 0
	for i, step := range steps {
		view := *task
		files = slices.Concat(files, step.Files)
		view.Files, view.Prompt, view.Solution, view.SolutionFiles, view.Score = files, step.Prompt, step.Solution, step.SolutionFiles, step.Score
		view.Agent = tasks.AgentTerms{
			User: cmp.Or(step.Agent.User, task.Agent.User), WallTime: cmp.Or(step.Agent.WallTime, task.Agent.WallTime),
			Env: map[string]string{}, Artifacts: slices.Concat(task.Agent.Artifacts, step.Agent.Artifacts),
		}
		maps.Copy(view.Agent.Env, task.Agent.Env)
		maps.Copy(view.Agent.Env, step.Agent.Env)
		turns, laid = append(turns, turn{index: i, step: step, task: &view, files: files[laid:]}), len(files)
	}
	return turns
}

// inPlace reports whether the turn is graded in the agent's own sandbox.
func (t turn) inPlace() bool {
	return t.task.Score.InPlace()
}

// lasting reports whether what the agent leaves running is still of use when it ends.
func (t turn) lasting() bool {
	return t.inPlace() || len(t.task.Steps) > 0 || len(t.task.Score.Collect) > 0
}

const mainReward = "reward"

func rewardsOf(grade scoring.Grade) map[string]float64 {
	rewards := map[string]float64{}
	for _, metric := range grade.Metrics {
		rewards[metric.Name] = metric.Value
	}
	rewards[mainReward] = grade.Reward
	return rewards
}

// cleared reports whether a grade lets the agent go on to the next step.
func (t turn) cleared(grade scoring.Grade) bool {
	rewards := rewardsOf(grade)
	for name, least := range t.step.MinReward {
		if got, ok := rewards[name]; !ok || got < least {
			return false
		}
	}
	return true
}

// combine makes one grade of those of the steps that were reached.
func combine(task *tasks.Task, grades []scoring.Grade) scoring.Grade {
	if len(task.Steps) == 0 {
		return grades[0]
	}
	counted := grades
	if task.StepReward == tasks.StepsFinal {
		counted = grades[len(grades)-1:]
	}
	total, sums := scoring.Grade{Verdict: tasks.VerdictFailed}, map[string]float64{}
	for _, grade := range counted {
		for name, value := range rewardsOf(grade) {
			sums[name] += value
		}
		if grade.Verdict != tasks.VerdictPassed && total.Verdict == tasks.VerdictFailed {
			total.Verdict = grade.Verdict
		}
	}
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		total.Metrics = append(total.Metrics, tasks.Metric{Name: name, Value: sums[name] / float64(len(counted))})
	}
	if total.Reward = sums[mainReward] / float64(len(counted)); total.Reward >= 1 {
		total.Verdict = tasks.VerdictPassed
	}
	for i, grade := range grades {
		step := task.Steps[i].Name
		total.Output += "rollfarm: step " + step + "\n" + grade.Output
		total.Metrics = append(total.Metrics, tasks.Metric{Name: step + "/" + mainReward, Value: grade.Reward})
		for _, test := range grade.Tests {
			test.Name = step + "/" + test.Name
			total.Tests = append(total.Tests, test)
		}
	}
	return total
}
