package scoring

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/scoring/complaint"
	"github.com/rollfarm/rollfarm/tasks"
)

// obstacle is what a grader says stopped it. The agent's code can print the
// same words, so only the obstacle of a control ever costs a row its reward.
type obstacle struct {
	// problem is empty if there is none.
	problem string
	kind    complaint.Kind
	name    string
	// agents says that the task leaves it to the agent to remove.
	agents bool
	// supply lists the paths at which an agent could put what is missing.
	supply []string
}

func (o obstacle) is(other obstacle) bool { return o.kind == other.kind && o.name == other.name }

// ordinaryComplaints are those with which a working grader often gives its 0.
var ordinaryComplaints = []complaint.Kind{complaint.NoFile, complaint.NoName, complaint.Exception, complaint.NoNetwork}

// obstacleOf reads a grader's output. After a verdict, it finds only what suggests that nothing was tested.
func (l *layout) obstacleOf(output string, code int, died bool) obstacle {
	c := complaint.Read(output, code)
	if c.Kind == complaint.None && (code == 126 || code == 127) {
		c = l.silencedProgram()
	}
	o := obstacle{problem: c.Line, kind: c.Kind, name: c.Name, agents: l.editable(c.In)}
	switch c.Kind {
	case complaint.None:
		return obstacle{}
	case complaint.NoProgram:
		o.supply = l.carried(l.placesOfProgram(c.Name)...)
		o.agents = o.agents || slices.ContainsFunc(o.supply, l.assigned)
	case complaint.NoModule:
		top, _, inPackage := strings.Cut(c.Name, ".")
		o.supply = l.carried(top+".py", top)
		checked := c.In == "<string>" && !died // `python3 -c "import calc"` is a test that calc is there
		asked := len(o.supply) > 0 && (checked || l.asksForModule(top))
		o.agents = o.agents || inPackage || asked || slices.ContainsFunc(o.supply, l.assigned)
	case complaint.NoName:
		top, _, _ := strings.Cut(c.Name, ".")
		o.agents = o.agents || slices.ContainsFunc(l.carried(top+".py", top+"/__init__.py"), l.assigned)
	case complaint.BadUsage:
		if c.Name != "" {
			o.supply = l.carried(c.Name)
		}
		o.agents = slices.ContainsFunc(o.supply, l.assigned)
	case complaint.NoFile:
		o.agents = len(l.carried(c.Name)) > 0
	case complaint.Assertion:
		o.agents = true
	}
	usual := o.agents || slices.Contains(ordinaryComplaints, c.Kind)
	if usual && !died {
		return obstacle{}
	}
	return o
}

// silencedProgram goes by the grader's command, where the shell's own complaint was thrown away.
func (l *layout) silencedProgram() complaint.Complaint {
	for word := range strings.FieldsSeq(l.score.Run) {
		if at := strings.Index(word, "./"); at >= 0 && strings.Trim(word[:at], `"'$(`) == "" {
			name := strings.TrimRight(word[at:], `"');`)
			return complaint.Complaint{Kind: complaint.NoProgram, Name: name, Line: name + " cannot be run"}
		}
	}
	return complaint.Complaint{}
}

// placesOfProgram lists where the agent could put a program. One on PATH is its to put only if `paths` says so.
func (l *layout) placesOfProgram(name string) []string {
	if strings.Contains(name, "/") {
		return []string{name}
	}
	var places []string
	for _, bin := range append(strings.Split(l.task.Environment.Env["PATH"], ":"), "/usr/local/bin", "/usr/bin") {
		if bin != "" && layer.Within(l.site.Abs(bin), l.roots...) {
			places = append(places, path.Join(bin, name))
		}
	}
	return places
}

// carried returns, as absolute paths, those of names at which the agent's changes reach the grader.
func (l *layout) carried(names ...string) (paths []string) {
	for _, name := range names {
		name = l.site.Abs(name)
		private := l.isHidden(name) || layer.Within(name, ownFolder) || l.score.Logs && layer.Within(name, testsFolder)
		if !private && (l.score.InPlace() || layer.Within(name, l.roots...)) {
			paths = append(paths, name)
		}
	}
	return paths
}

// editable reports whether a script that ran is the agent's to mend.
func (l *layout) editable(script string) bool {
	if script == "" || script[0] == '<' || strings.Contains(script, "/lib/python") {
		return false
	}
	return len(l.carried(script)) > 0 && layer.Within(l.site.Abs(script), l.roots...)
}

// assigned reports whether the task gives a path to the agent: `files` has it, `paths` lists that very one, or it is asked for by name.
func (l *layout) assigned(name string) bool {
	_, given := l.visible[name]
	return given || slices.Contains(l.roots, name) || strings.Contains(path.Base(name), ".") && mentions(l.task.Prompt, path.Base(name))
}

// asksForModule goes by the task's words, since no control can tell a library from a module that the agent was to write.
func (l *layout) asksForModule(name string) bool {
	if slices.ContainsFunc(l.task.Files, func(f tasks.File) bool { return mentions(f.Text, name+".py") }) {
		return true
	}
	return slices.ContainsFunc(sentenceEnd.Split(l.task.Prompt, -1), func(sentence string) bool {
		return strings.Contains(sentence, name+"/") || mentions(sentence, name) && moduleWord.MatchString(sentence)
	})
}

var (
	sentenceEnd = regexp.MustCompile(`[.!?]\s|\n`)
	moduleWord  = regexp.MustCompile(`(?i)\b(?:module|package|import|install)`)
)

// blocksEveryAgent reports whether it lies where no agent's work could remove it.
func (o obstacle) blocksEveryAgent() bool { return o.problem != "" && !o.agents && len(o.supply) == 0 }

// isProgramToSupply reports whether it is a missing program that an agent could write.
func (o obstacle) isProgramToSupply() bool { return o.kind == complaint.NoProgram && len(o.supply) > 0 }
