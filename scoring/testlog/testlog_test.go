package testlog

import "testing"

const (
	djangoLog = `Testing against Django installed in '/testbed/django'
  Applying sites.0001_initial... OK
test_a (app.tests.A) ... ok
test_b (app.tests.A)
Says what it does ... and more. ... FAIL
test_c (app.tests.A) ... Internal Server Error: /x/
ok
test_sub (app.tests.A) ... test_d (app.tests.A) ... skipped 'no database'
test_e (app.tests.A.test_e) ... expected failure
test_f (app.tests.A) ... unexpected success
test_g (app.tests.A) ... ok
FAIL
setUpClass (app.tests.B) ... ERROR

======================================================================
FAIL: test_sub (app.tests.A) (i=1)
----------------------------------------------------------------------
AssertionError: 1 != 2
test_b (app.tests.A) ... ok

----------------------------------------------------------------------
Ran 8 tests in 0.010s

FAILED (failures=3)
test_late (app.tests.A) ... ok
`
	sympyLog = "sympy/core/tests/test_a.py[5] \ntest_a ok\ntest_twice F\ntest_slow Slow w\ntest_noisy hello\nE\ntest_x f      [FAIL]\n" +
		"sympy/core/tests/test_b.py[1] \ntest_twice \x1b[0;32mok\x1b[0m     [OK]\r\n" +
		"______ sympy/core/tests/test_a.py:test_twice ______\n tests finished: 2 passed, 1 failed, 1 skipped, 1 expected to fail, \n1 exceptions, in 0.1 seconds\n"
	pytestLog = "a.py::test_v SKIPPED (why) [ 50%]\nPASSED a.py::B::test_a[x - y]\nFAILED a.py::test_b - assert [1] == [2]\nPASSED a.py::test_b\n" +
		"SKIPPED [1] a.py:3: why\n=== 1 failed, 1 passed in 0.12 seconds ===\nPASSED a.py::test_late\n"
	junitReport = `<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite>
<testcase classname="t.a.B" name="test_a[x y]"/><testcase classname="t.a" name="test_p[/usr/lib]"><failure message="no"/></testcase>
<testcase classname="t.a" name="test_x"><skipped type="pytest.xfail"/></testcase><testcase classname="t.a" name="test_s"><skipped/></testcase>
<testcase classname="t.a" name="test_t"/><testcase classname="t.a" name="test_t"><error message="teardown"/></testcase></testsuite></testsuites>`
	absent Status = -1
)

func TestParsers(t *testing.T) {
	for report, want := range map[*Report]map[string]Status{
		Unittest(djangoLog): {
			"test_a (app.tests.A)": Passed, "app.tests.A.test_a": Passed, "Says what it does ... and more.": Failed, "test_b (app.tests.A)": Failed,
			"test_c (app.tests.A)": Passed, "test_sub (app.tests.A)": Failed, "test_d (app.tests.A)": Skipped, "test_e (app.tests.A)": ExpectedFailure,
			"test_f (app.tests.A)": Failed, "test_g (app.tests.A)": Failed, "test_late (app.tests.A)": absent,
		},
		SymPy(sympyLog): {
			"test_a": Passed, "test_twice": Passed, "sympy/core/tests/test_a.py:test_twice": Failed, "test_slow": Skipped, "test_noisy": Errored, "test_x": ExpectedFailure,
		},
		Pytest(pytestLog): {"a.py::test_v": Skipped, "a.py::B::test_a[x - y]": Passed, "a.py::B::test_a[x": Passed, "a.py::test_b": Failed, "a.py::test_late": absent},
		JUnit(true, []byte(junitReport)): {
			"t/a.py::B::test_a[x y]": Passed, "t/a.py::B::()::test_a[x": Passed, "t/a.py::test_p[/lib]": Failed, "t/a.py::test_x": ExpectedFailure,
			"sub/t/a.py::test_s": Skipped, "t/a.py::test_t": Errored, "t/b.py::test_s": absent,
		},
	} {
		if report.Closings != 1 || report.Oddities != nil {
			t.Errorf("%d closings and %q, for %v", report.Closings, report.Oddities, want)
		}
		for name, status := range want {
			if got := report.Find(name); (got == nil) != (status == absent) || got != nil && got.Status != status {
				t.Errorf("%s is %+v, want %d", name, got, status)
			}
		}
	}
	if cut := JUnit(true, []byte(junitReport[:len(junitReport)-5])); cut.Closings != 0 || cut.Tests != nil {
		t.Errorf("a report that is cut short gives %+v", cut)
	}
}

// fuzz checks that nothing is reported without a closing line, and that no test is found better than it was reported.
func fuzz(f *testing.F, seed string, parse func(string) *Report) {
	f.Add(seed)
	f.Fuzz(func(t *testing.T, log string) {
		report := parse(log)
		if report.Closings == 0 && len(report.Tests) > 0 {
			t.Error("a run that did not finish has results")
		}
		for _, test := range report.Tests {
			if found := report.Find(test.Name); found == nil || found.Status < test.Status {
				t.Errorf("%+v is found as %+v", test, found)
			}
		}
	})
}

func FuzzUnittest(f *testing.F) { fuzz(f, djangoLog, Unittest) }
func FuzzSymPy(f *testing.F)    { fuzz(f, sympyLog, SymPy) }
func FuzzPytest(f *testing.F)   { fuzz(f, pytestLog, Pytest) }
func FuzzJUnit(f *testing.F) {
	fuzz(f, junitReport, func(report string) *Report { return JUnit(true, []byte(report)) })
}
