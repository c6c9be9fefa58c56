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
	// oldLog is Python 3.9's, in which a class's fixtures have no name.
	oldLog = `test_a (t.A) ... Loading (cached)
ok
test_b (t.A)
Handles input (unicode) ... ok
test_c (t.A) ... Connecting (db.local) ... done
test_c (t.A)
ok
test_größe (t.f.<locals>.A) ... ok
test_sub (t.A)
Has parts. ... test_z (t.A) ... ok
ERROR
test_a (t.C) ... ok
skipped 'no db'
test_s (t.E) ... skipped 'no'
cleaned up ok
test_a (t.E) ... ok
level=ERROR
lib ()
Doctest: lib ... FAIL
add (lib)
Doctest: lib.add ... ok
/t/r.txt
Doctest: r.txt ... FAIL
t.test_b (unittest.loader._FailedTest) ... ERROR

======================================================================
ERROR: setUpClass (t.B)
======================================================================
ERROR: t.test_b (unittest.loader._FailedTest)
======================================================================
FAIL: test_sub (t.A) (i=2)
======================================================================
FAIL: lib ()
======================================================================
FAIL: /t/r.txt
Ran 13 tests in 0.010s

FAILED (failures=3, errors=2, skipped=2)
`
	noisySymPyLog = "a.py[3] \ntest_a x + E\nok\ntest_b X\ns\ntest_c ok    [OK]\nE\n== tests finished: 2 passed, 1 skipped, in 0.1 seconds ==\n"
	subtestLog    = "PASSED a.py::A::test_sub\nSUBFAILED(i=2) a.py::A::test_sub - AssertionError: 2 != 1\n=== 1 failed, 1 passed in 0.05s ===\n"
	looseReport   = "\ufeff<?xml version=\"1.1\" encoding=\"latin1\"?><testsuites><testcase classname=\"A\" name=\"off\" status=\"notrun\"/>" +
		"<testcase name=\"red\"><failure message=\"\x1b[31m\"/></testcase><testcase name=\"a&#10;b\"><system-out>&#27;&#x0;</system-out></testcase></testsuites>"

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
		Unittest(oldLog): {
			"t.A.test_a": Passed, "Handles input (unicode)": Passed, "t.A.test_b": Passed, "t.A.test_c": Passed, "test_größe (t.f.<locals>.A)": Passed,
			"Has parts.": Failed, "t.A.test_sub": Failed, "t.A.test_z": Passed, "t.B.setUpClass": Errored, "t.C.test_a": Passed, "t.E.test_s": Skipped,
			"t.E.test_a": Passed, "Doctest: lib": Failed, "lib.add": Passed, "/t/r.txt": Failed, "t.test_b (unittest.loader._FailedTest)": Errored,
		},
		SymPy(noisySymPyLog): {"test_a": Passed, "test_b": Skipped, "test_c": Passed},
		Pytest(subtestLog):   {"a.py::A::test_sub": Failed},
		JUnit(false, []byte(looseReport), []byte("Test set: A")): {"A.off": Skipped, "red": Failed, "a\nb": Passed},
		Pytest(pytestLog): {"a.py::test_v": Skipped, "a.py::B::test_a[x - y]": Passed, "a.py::B::test_a[x": Passed, "a.py::test_b": Failed, "a.py::test_late": absent},
		JUnit(true, []byte(junitReport)): {
			"t/a.py::B::test_a[x y]": Passed, "t/a.py::B::()::test_a[x": Passed, "t/a.py::test_p[/lib]": Failed, "t/a.py::test_x": ExpectedFailure,
			"sub/t/a.py::test_s": Skipped, "t/a.py::test_t": Errored, "t/b.py::test_s": absent,
		},
	} {
		if report.Closings != 1 || report.Oddities != nil || report.Terse {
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

func TestASkipWithoutANameIsNoted(t *testing.T) {
	for _, test := range Unittest(oldLog).Tests {
		if test.SkipFollows != (test.Name == "test_a (t.C)") {
			t.Errorf("%+v", test)
		}
	}
}

func TestRunnersThatNameOnlyFailures(t *testing.T) {
	const rule = "\n======================================================================\n"
	for name, report := range map[string]*Report{
		"unittest, passing": Unittest("..\nRan 2 tests in 0.1s\n\nOK\n"),
		"unittest, failing": Unittest("F" + rule + "FAIL: test_a (t.A)\nRan 1 test in 0.1s\n"),
		"pytest":            Pytest("FAILED a.py::test_a\n=== 1 failed, 1 passed in 0.1s ===\n"),
		"SymPy":             SymPy("a.py[1] F [FAIL]\n___ a.py:test_a ___\n== tests finished: 0 passed, 1 failed\n"),
	} {
		if !report.Terse {
			t.Errorf("%s is taken for verbose", name)
		}
	}
	if Unittest("ERROR" + rule + "ERROR: setUpClass (t.A)\nRan 0 tests in 0.1s\n").Terse {
		t.Error("a run in which no test started is taken for terse")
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
