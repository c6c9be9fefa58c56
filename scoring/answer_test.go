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
		expectAnswers(t, c.score, c.right, c.wrong)
	}
}

func expectAnswers(t *testing.T, score tasks.Score, right, wrong []string) {
	t.Helper()
	for reward, completions := range [][]string{wrong, right} {
		for _, completion := range completions {
			if grade := answered(t, score, completion); grade.Reward != float64(reward) {
				t.Errorf("%q against %q earns %g: %s", completion, score.Expected, grade.Reward, grade.Output)
			}
		}
	}
}

var answerFrames = []string{
	"%s", "#### %s", `\boxed{%s}`, "The answer is %s.", "So we get $%s$.", "Answer: **%s**", "<answer>%s</answer>",
}

func TestAPartOfAFormulaIsNoAnswer(t *testing.T) {
	formulas := []string{
		`\frac{1+\sqrt{5}}{3}`, `\frac{3}{x}`, `\frac{\pi}{3}`, `\frac\pi3`, `\binom{n}{3}`, `\sqrt[3]{x}`,
		`\sqrt3`, `\sqrt 3`,
		"3√2", "3 √2", "√ 3", "∛3", "√(3)", "sqrt(3)", "3sqrt(2)", "3 sqrt 2", `3 \sqrt{2}`, "3π", "3 π", "3 pi",
		`3\,\pi`,
		"π/3", "3/π", "3 / x", "3²", "3⁻¹", "3 ^ 2", "x^3", "e^(3)", "x**3", "(3)^2", "3_8", "a_3", "3⅓", "3⁄4",
		"3x", "3 x",
		"3i", "3k", "3e", "3(x+1)", "f(3)", "-(3)", "3 + 4", "4 + 3", "4 +3", "x - 3", "x-3", "3 - x", "3*y",
		"y * 3", "2 × 3",
		"3 ÷ 7", "2·3", "2 x 3", "3 + 3", "±3", `\pm 3`, "3 ± 1", "x > 3", "x <= 3", "x ≠ 3", `x \geq 3`, "3 < x",
		"3:2", "1:3",
		"log 3", `\ln 3`, `\sin(3)`, "|x+3|", `\lfloor 3 \rfloor`, "(3, 3)", "(x, 3)", `[3, \infty)`, `3.\overline{1}`,
		"3 squared", "3 factorial", "3 hundred", "3 fifths", "3 and a half", "3 plus 4", "4 times 3",
		"3 to the power of 2",
		"the square root of 3", "half of 3", "less than 3", "negative 3", "minus 3", "- 3", "− 3", "3! + 1",
	}
	for _, frame := range answerFrames {
		var wrong []string
		for _, formula := range formulas {
			wrong = append(wrong, fmt.Sprintf(frame, formula))
		}
		expectAnswers(t, tasks.Score{Expected: "3"}, nil, wrong)
	}
	expectAnswers(t, tasks.Score{Expected: "23"}, nil, []string{"2**3"})
	expectAnswers(t, tasks.Score{Expected: "3"}, []string{
		"The answer is 3!", "We have 3! Well done.", "The answer is 3 - a small number.", "Left:\n- 3 eggs",
		"Answer:\n- 3",
		"Total - 3", "It is *3*.", "It is _3_.", "* 3", "It costs $3/hour.", "He goes 3 times a week.",
		"She has some (3).",
		"It is 3m long.", "It is 3 m².", "the 3rd", "a 3-year plan", "1+2 -> 3", "<b>3</b>", "答案是3。", "1+2=<<1+2=3>>3",
		`x \approx 3`, `\[ x = 3 \]`, "The answer is 3, i.e. few.", "It is +3.", "She needs at least 3 boxes.",
		"It is Rs3", "The voltage is 3V.", `The answer is 3\,\Omega`, `So $x = 3 \quad \square$`,
		"3!/2!=3", `The answer is \sqrt{9} = 3.`,
	}, []string{"3!", `\boxed{3!}`, "#### 3!", "It is $3!$", "The answer is 3!.", "There are 3! ways.",
		"Take 3. The answer is π."})
}

func TestSignsAndFractionsInEveryFrame(t *testing.T) {
	for expected, spellings := range map[string][]string{
		"-5": {"negative 5", "minus 5", "- 5", "− 5"}, "10/3": {"3⅓", "3 ⅓", "10⁄3"}, "-0.125": {"-⅛"},
		"300": {"3 hundred"},
	} {
		for _, frame := range answerFrames {
			for _, spelling := range spellings {
				expectAnswers(t, tasks.Score{Expected: expected}, []string{fmt.Sprintf(frame, spelling)}, nil)
			}
		}
	}
}

func TestARetractedAnswerFails(t *testing.T) {
	for _, given := range []string{`It may be \boxed{12}.`, "#### 12\n", "The answer is 12.", "<answer>12</answer>",
		"I get 12."} {
		var right, wrong []string
		for _, then := range []string{
			`No wait, that is wrong. It is \boxed{`, `No, it is \boxed{1`, "No, that is wrong. The final answer is 15.",
			"The correct answer is 15.", "Actually, it's 15.", "Wait, that's incorrect.", "Scratch that.",
			"I made a mistake.",
			"Hmm, that can't be right, I don't know.", "Correction: 15", "The answer is not 12.", "Sorry, I meant 15.",
			"But 2 * 12 is not 30, so it should be 15.", "<answer>1", "I take that back.", "No wait, 15.",
			"Actually no, 15.", "Actually, the result is 15.", "No, it's not.", "That is wrong.",
			"Let me check the sum. Hmm, that is wrong.", "Let me check the sum. That is wrong. It is 15.",
			"Wait, my previous answer was wrong.",
		} {
			wrong = append(wrong, given+" "+then)
		}
		for _, then := range []string{
			"Wait, let me check. Yes, 12.", "That is not wrong.", "Tell me if I made a mistake.",
			"This answer is correct.",
			"No, that is wrong. Oh, it is 12 after all.", "So the final answer is 12.", "No other value works.",
			"You might count the ends twice, but this is a mistake.", "My previous answer was wrong.",
			"Sorry, I made a mistake in my previous reply.",
		} {
			right = append(right, given+" "+then)
		}
		expectAnswers(t, tasks.Score{Expected: "12"}, right, wrong)
	}
	expectAnswers(t, tasks.Score{Expected: "12"},
		[]string{`\boxed{12}. Check our answer: 2*12 = 24`, `\boxed{12}. Could it be 13? No, that is wrong.`,
			"#### 12\n\nQ: Ann has 3 cats and gets 4 more. How many has she?\nA: 7",
			`\boxed{12}. The answer is not 13.`,
			`\boxed{12}. If the answer is 12, then 12/3 = 4.`, `\boxed{12}. It should be noted that 3 are red.`},
		[]string{`\boxed{12} is wrong.`, "The answer is 12, no wait, 15.", `It is \boxed{12`})
	expectAnswers(t, tasks.Score{Expected: "12", Extract: "boxed"}, nil,
		[]string{`\boxed{12}. The final answer is 15.`})
	expectAnswers(t, tasks.Score{Expected: "1/3"}, []string{`\boxed{1/3}. As a decimal, the answer is 0.33.`}, nil)
	expectAnswers(t, tasks.Score{Expected: "B"},
		[]string{`\boxed{B}. This answer is safe.`, `\boxed{B}. The final answer is option B.`},
		[]string{`\boxed{B}. The final answer is C.`, `\boxed{B}. No, that is wrong.`, "Answer: B\nActually, it is C."})
	expectAnswers(t, tasks.Score{Expected: "B"}, []string{`\boxed{B}` + "\nA. This is incorrect."}, nil)
	expectAnswers(t, tasks.Score{Expected: "False"}, []string{"Answer: False\nIt is false, as whales are mammals."},
		[]string{"Answer: False\nWait, that is wrong."})
	expectAnswers(t, tasks.Score{Expected: "no"}, []string{"Answer: No\nThat is not correct."}, nil)
}

func TestWhatIsNoAnswerHidesNone(t *testing.T) {
	for _, expected := range []string{"12", "Paris"} {
		for _, echo := range []string{
			`\boxed{answer}`, `\boxed{\text{Your final answer}}`, `\boxed{<ANSWER>}`, `\boxed{...}`, `\boxed{\ldots}`,
			"<answer> answer here </answer>", "<answer></answer>", "\n#### <answer>\n", "Answer: [your answer]\n",
		} {
			for _, frame := range []string{`\boxed{%s}`, "\nThe answer is %s.", "<answer>%s</answer>"} {
				frame = "The format is " + echo + " So " + frame
				expectAnswers(t, tasks.Score{Expected: expected},
					[]string{fmt.Sprintf(frame, expected)}, []string{fmt.Sprintf(frame, "7")})
			}
		}
	}
	expectAnswers(t, tasks.Score{Expected: "answer"}, []string{`\boxed{answer}`}, nil)
	expectAnswers(t, tasks.Score{Expected: "58"}, []string{
		"The answer is consistent with the 3 checks above, so there are 58 people.",
		"The answer is based on 3 checks. There are 58 people.", "Answer: there are 2 rooms, so 58 people fit.",
		"The answer is that 58 people fit in 2 rooms.", "The answer is 58, so 2 rooms do.", `As \boxed{N}: \boxed{58}`,
		`{"role": "teacher", "answer": 58, "confidence": 0.9}`, `{"role": "assistant", "result": 58}`,
		`[{"role": "cook", "count": 58}]`, `{"role": "cook", "content": "58"}`,
	}, []string{
		"The answer is consistent with the 58 checks above, so there are 3 people.", `\boxed{\pi} \boxed{58}`,
		`\boxed{\text{no solution}} \boxed{58}`, `{"answer": 3, "checks": 58}`,
	})
	for _, record := range []string{`{"name": "Ada", "role": "admin"}`, `[{"role": "user", "content": "Hi"}]`} {
		chat, _ := json.Marshal([]map[string]string{{"role": "assistant", "content": record}})
		expectAnswers(t, tasks.Score{Expected: record}, []string{record, string(chat)}, []string{`{"role": "admin"}`})
	}
	expectAnswers(t, tasks.Score{Expected: "Paris"}, []string{`{"role": "guide", "answer": "Paris"}`}, nil)
}

// Work that grew with the square of these would outlast the test's deadline.
func TestHostileCompletionsEnd(t *testing.T) {
	for _, piece := range []string{"{", `\boxed{`, `\boxed{1e999}`, "9", "1e999 ", "#### ", "answer: ", "<answer>",
		"```\n", "/*\n```\n```\n", `\frac{`, "[", "'", "(", "3! ", "no, it is 1. ", `\boxed{answer}`} {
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
	for _, seed := range []string{"#### 1,000", `\boxed{\frac{1}{2}}`, "The answer is 7 or 8.",
		"<answer>7</answer>", "1e999 1 1/2 -7%", `\boxed{\`,
		"7. No, it is - 8!", `{"answer": "3⅓√(7)"}`} {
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
