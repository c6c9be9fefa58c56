package scoring

import "github.com/rollfarm/rollfarm/tasks"

// completionScorer returns the scorer of a completion or of a list, and nil for any other type.
func completionScorer(score tasks.Score) Scorer {
	if score.Type == tasks.ScoreFunction {
		return function{score}
	}
	return nil
}
