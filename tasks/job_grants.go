package tasks

// Grant is what a job file says of one network. It tells `none` from silence.
type Grant struct {
	Network
	Given bool
	// Overrides says that it beats what any task asks for.
	Overrides bool
}

// Grants returns the job's environment.network and score.network, for a format whose tasks ask for their own.
func (j *Job) Grants() (agent, grader Grant) {
	return grant(j.environment, j.overrides.environment, func(e Environment) Network { return e.Network }),
		grant(j.score, j.overrides.score, func(s Score) Network { return s.Network })
}

func grant[T any](defaults, overrides layer[T], of func(T) Network) (g Grant) {
	for i, l := range []layer[T]{defaults, overrides} {
		if s := l.find("network"); s != nil {
			var zero T
			g = Grant{Network: of(layer[T]{s}.over(zero)), Given: true, Overrides: i == 1}
		}
	}
	return g
}

// Variables returns the environment.env of the job file itself.
func (j *Job) Variables() map[string]string {
	return j.overrides.environment.over(j.environment.over(Environment{})).Env
}
