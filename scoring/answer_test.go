package scoring

import (
	"context"
	"encoding/json"
	"fmt"
	"math/big"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

func answered(t *testing.T, score tasks.Score, completion string) Grade {
	t.Helper()
	grade, err := answer{score}.Grade(context.Background(), Request{Work: Work{Completion: completion}})
	if err != nil {
		t.Fatal(err)
	}
	return grade
}

func TestAnswers(t *testing.T) {
	for _, c := range []struct {
		score        tasks.Score
		right, wrong []string
	}{
		{tasks.Score{Expected: "1000"},
			[]string{"1,000", "#### 1,000", "#### $1,000.00", "1e3", "So 1000.", `\boxed{1{,}000}`, `\boxed{1\,000}`, `$\boxed{\$1000}$`, `\boxed{10 \times 10^2}`,
				`\boxed{\text{1000 eggs}}`, `\boxed{1000\text{ cm}^2}`, `\boxed{x = 1000}`, "#### 1000\nI checked it 2 times.", "**Answer:** 1000 for all 9 days",
				"The answer is 999 + 1 = 1000.", "#### Step 1\nadd 5\n#### 2. Sum up\nWe get 1000", "<think>#### 5</think>1 thousand", "1010-10=1000", "It covers 1000 m^2",
				`Put it in \boxed{}: \boxed{1000}, so \boxed{1000}`, "<answer>1000</answer> 3", `[{"role": "user", "content": "#### 7"}, {"role": "assistant", "content": "1000"}]`},
			[]string{"", "-1000", "10,00", "1000.1", "999 or 1000", "999, 1000", "998 999 1000", "999\n1000", "#### 999\n#### 1000", "#### 1000 or 999", "#### 1000, 999",
				`\boxed{999} \boxed{1000}`, `\boxed{1000} or maybe 999`, `\boxed{999, 1000}`, "\\boxed{999}\n#### 1000", "The answer is 1000 or 999.", "The answer is 1000. Or 999.",
				"The answer is 999. The answer is 1000.", "between 1 and 1000", "1-1000", "x = 9 or x = 1000", "It is not 1000", `\boxed{1000\pi}`, `\boxed{\sqrt{1000}}`, "2^{1000}",
				`\boxed{1000x}`, "1000 million", "<think>1000", `[{"role": "user", "content": "1000"}]`, "1e999999999", "1000/0", "<answer>9</answer><answer>1000</answer>"}},
		{tasks.Score{Expected: "0.5"}, []string{"1/2", ".5", "50%", `\boxed{\frac{1}{2}}`, `\boxed{\dfrac12}`, `\boxed{50\%}`, "5e-1", "½"}, []string{"5", "0.50001", "2", "-1/2"}},
		{tasks.Score{Expected: "50"}, []string{"50%", "$50.00"}, []string{"0.5"}},
		{tasks.Score{Expected: `\frac{23}{2}`}, []string{"11.5", "11 1/2", `11\frac{1}{2}`, "23/2"}, []string{"2", "11/2"}},
		{tasks.Score{Expected: "-3"}, []string{"−3", "It is -$3.", `\boxed{-\frac{6}{2}}`}, []string{"3", "7-3"}},
		{tasks.Score{Expected: "So 9 * 2\n#### 18"}, []string{"A: 18"}, []string{"9"}},
		{tasks.Score{Expected: "9007199254740993"}, []string{"9,007,199,254,740,993"}, []string{"9007199254740992"}},
		{tasks.Score{Expected: "3.14", Tolerance: 0.01}, []string{"3.15", "22/7"}, []string{"3.151", "nan", "inf"}},
		{tasks.Score{Expected: "New York"}, []string{"new  york.", "The answer is **New York**.", `\boxed{\text{New York}}`, "It is a big city.\n#### New York"},
			[]string{"York", "New York or Paris", "Paris\nNew York", "#### Paris\n#### New York", "not New York"}},
		{tasks.Score{Expected: "B"}, []string{"(B)", "Answer: b"}, []string{"A, B", "Answer: A\nAnswer: B"}},
		{tasks.Score{Expected: `\frac{\sqrt{2}}{2}`}, []string{`so \boxed{ \dfrac{\sqrt{2}}{2} }`}, []string{"2", `\boxed{\frac{\sqrt{2}}{2}`}},
		{tasks.Score{Expected: "7", Extract: "hashes"}, []string{"#### 7"}, []string{"7", `\boxed{7}`}},
		{tasks.Score{Expected: "7", Extract: "boxed"}, []string{`\boxed{7} #### 8`}, []string{"#### 7"}},
		{tasks.Score{Expected: "7", Extract: "last_number"}, []string{"#### 8 is wrong, it is 7"}, []string{"7 is wrong, it is 8"}},
		{tasks.Score{Expected: "7", Extract: `Result=(\S+)`}, []string{"Result=7.0 after 3"}, []string{"7", "Result=8 Result=7"}},
	} {
		for reward, completions := range [][]string{c.wrong, c.right} {
			for _, completion := range completions {
				if grade := answered(t, c.score, completion); grade.Reward != float64(reward) {
					t.Errorf("%q against %q earns %g: %s", completion, c.score.Expected, grade.Reward, grade.Output)
				}
			}
		}
	}
}

// Work that grew with the square of these would outlast the test's deadline.
func TestHostileCompletionsEnd(t *testing.T) {
	for _, piece := range []string{"{", `\boxed{`, `\boxed{1e999}`, "9", "1e999 ", "#### ", "answer: ", "<answer>", "```\n", "/*\n```\n```\n", `\frac{`, "[", "'"} {
		completion := strings.Repeat(piece, 1<<20/len(piece))
		for _, expected := range []string{"7", "seven"} {
			if answered(t, tasks.Score{Expected: expected}, completion).Reward != 0 {
				t.Errorf("%q earns a reward", piece)
			}
		}
		programCode(completion, "")
		functionCode(completion, "f")
	}
}

func TestGSM8KLabels(t *testing.T) {
	type row struct {
		Answer, Completion string
		Expected           bool
	}
	read := func(name string) (rows []row) {
		data, err := os.ReadFile(filepath.Join("..", "..", "shared", "data", name))
		if err != nil {
			t.Skipf("the public data is absent: %v", err)
		}
		if err := json.Unmarshal([]byte("["+strings.ReplaceAll(strings.TrimSpace(string(data)), "\n", ",")+"]"), &rows); err != nil {
			t.Fatal(err)
		}
		return rows
	}
	problems, passed := read("gsm8k-test.jsonl"), 0.0
	for i, sample := range read("gsm8k-gpt3.jsonl") {
		_, expected, _ := strings.Cut(problems[i].Answer, "#### ")
		grade := answered(t, tasks.Score{Expected: expected}, sample.Completion)
		if passed += grade.Reward; (grade.Reward == 1) != sample.Expected {
			t.Errorf("row %d, where %s is expected: %s", i, expected, grade.Output)
		}
		if grade := answered(t, tasks.Score{Expected: expected}, problems[i].Answer); grade.Reward != 1 {
			t.Errorf("row %d's own solution fails: %s", i, grade.Output)
		}
	}
	if passed != 742 {
		t.Errorf("%g passed, want 742", passed)
	}
}

func TestSpellingsOfOneNumberMatch(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		n, k := random.Int64N(2e9)-1e9, 1+random.Int64N(99)
		value := big.NewRat(n, 100)
		spellings := []string{value.FloatString(2), value.FloatString(5), fmt.Sprint(n, "e-2"), fmt.Sprint(n*k, "/", 100*k), fmt.Sprintf(`\frac{%d}{%d}`, n*k, 100*k), fmt.Sprint(n, "%")}
		frame := []string{"%s", "#### %s", `so $\boxed{%s}$.`, "After 3 steps the answer is %s.", "We are left with %s apples"}[random.IntN(5)]
		completion := fmt.Sprintf(frame, spellings[random.IntN(len(spellings))])
		right, wrong := spellings[random.IntN(len(spellings))], big.NewRat(n+1, 100).FloatString(2)
		if answered(t, tasks.Score{Expected: right}, completion).Reward != 1 || answered(t, tasks.Score{Expected: wrong}, completion).Reward != 0 {
			t.Errorf("%q must match %s and not %s", completion, right, wrong)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	for _, seed := range []string{"#### 1,000", `\boxed{\frac{1}{2}}`, "The answer is 7 or 8.", "<answer>7</answer>", "1e999 1 1/2 -7%", `\boxed{\`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, completion string) {
		total := 0.0
		for _, expected := range []string{"7", "8", "paris"} {
			total += answered(t, tasks.Score{Expected: expected}, completion).Reward
		}
		// Text may stand beside a number, but no reply is both 7 and 8.
		if total-answered(t, tasks.Score{Expected: "paris"}, completion).Reward > 1 {
			t.Errorf("%q passes for two numbers", completion)
		}
	})
}
