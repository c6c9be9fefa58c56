package scoring

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

type pythonCase struct{ name, prelude, completion, tests string }

func expectVerdict(t *testing.T, want string, cases []pythonCase) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			if strings.Contains(c.tests, "numpy") && exec.Command(hostPython(t), "-c", "import numpy").Run() != nil {
				t.Skip("this Python has no numpy")
			}
			score := tasks.Score{EntryPoint: "f", Prelude: c.prelude, Tests: c.tests}
			if got, output := gradeOnHost(t, score, c.completion); got != want {
				t.Errorf("%s, want %s:\n%s", got, want, output)
			}
		})
	}
}

const (
	identity = "def f(x): return x"
	listNode = "class Node:\n    def __init__(self, v, next=None): self.v, self.next = v, next\n    def valid(self): return self.v > 0\n"
)

func TestOrdinaryPythonPasses(t *testing.T) {
	expectVerdict(t, "passed", []pythonCase{
		{"values", "", "import copy\ndef f(x): return copy.deepcopy(x)", `
import collections as c, datetime as d, decimal, fractions, array
for v in [None, True, -0.0, float("nan"), float("inf"), 1j, "\ud800é\0", b"\xff", bytearray(b"a"), -7**9000, (), (1, [2, (3,)]),
          {1}, frozenset({(1, 2)}), {(1, 2): {3: 4}}, c.Counter("aab"), c.OrderedDict(b=1, a=2), c.defaultdict(list, a=[1]),
          c.deque([1], 3), decimal.Decimal("1.10"), fractions.Fraction(1, 3), range(1, 9, 2), slice(1), int, array.array("i", [1]),
          d.date(2020, 1, 2), d.datetime(2020, 1, 2, 3, tzinfo=d.timezone.utc), d.time(1), d.timedelta(1), list(range(100000))]:
    got = f(v)
    assert type(got) is type(v) and repr(got) == repr(v), v`},
		{"subclasses", "", `
import collections, enum
class S(str): pass
class F(float): pass
class L(list): pass
class E(enum.IntEnum): A = 3
P = collections.namedtuple("P", "x y")
def f(): return S("a"), F(1.5), L([1]), E.A, P(1, 2), {1: 2}.keys()`,
			"assert f() == ('a', 1.5, [1], 3, (1, 2), {1}) and f()[4].y == 2 and isinstance(f()[4], P)"},
		{"numpy", "", "import numpy as np\ndef f(a):\n    a[0] = 9\n    return a.sum(), a * 2, a.all(), np.float32(.5)", `
import numpy
a = numpy.arange(4).reshape(2, 2)
s, b, t, h = f(a)
assert s == 23 and b.shape == (2, 2) and (b == a * 2).all() and a[0, 0] == 9 and t == True and h == .5`},
		{"mutation and identity", "", "def f(a, d):\n    a[0].append(a); d['k'] = {1}; a[1] = 1.0\n    return a", `
inner = []; a = [inner, 1]; d = {}
assert f(a, d=d) is a and inner[0] is a and d == {"k": {1}} and type(a[1]) is float`},
		{"exceptions", "", `
class Mine(KeyError):
    def __init__(self, code): super().__init__("no"); self.code = code
def f(n): raise [ValueError("bad", 1), Mine(7), FileNotFoundError(2, "x")][n]`, `
def caught(n, kind):
    try: f(n)
    except kind as e: return e
assert caught(0, ValueError).args == ("bad", 1) and caught(1, Mine).code == 7 and str(caught(1, LookupError)) == "'no'"
assert caught(2, OSError).errno == 2`},
		{"generators", "", "def f(it):\n    for x in it: yield x * 2\ndef g(): return map(str, [1])", `
import itertools, types
assert list(itertools.islice(f(x for x in itertools.count()), 3)) == [0, 2, 4] and isinstance(f([]), types.GeneratorType)
assert list(f([1])) == [2] and list(g()) == ["1"] and "1" in g()`},
		{"callbacks", "", "def f(g, n): return lambda m: g(n) + m", "assert f(lambda x: f(abs, -x)(1), 2)(10) == 13"},
		{"objects of the tests", "", "def f(o, s):\n    o.n += 1; s.write('x')\n    return o.twice()", `
import io
class O:
    n = 1
    def twice(self): return self.n * 2
o, s = O(), io.StringIO()
assert f(o, s) == 4 and o.n == 2 and s.getvalue() == "x"`},
		{"classes", "", `
import collections
class V:
    def __init__(s, x): s.x = x
    def __eq__(s, o): return s.x == o.x
    def __add__(s, o): return V(s.x + o.x)
    def __mul__(s, k): return V(s.x * k)
class Cache(collections.OrderedDict):
    def put(s, k): s[k] = 1
LIMIT = 3`, `
assert V(1) + V(2) == V(3) and V(1) != V(2) and (V(2) * 2).x == 4 and isinstance(V(1), V) and LIMIT == 3
c = Cache(); c.put("a")
assert len(c) == 1 and "a" in c and c == {"a": 1}`},
		{"the prelude's class", listNode + "def f(n):\n", "    p = None\n    while n: n.next, p, n = p, n, n.next\n    return Node(-1, p)", `
head = None
for i in range(5000): head = Node(i, head)
r = f(head)
assert isinstance(r, Node) and r.next.v == 0 and head.next is None`},
		{"match", "", "import re\ndef f(s): return re.match('a(b)', s)", "assert f('ab') and not f('x') and f('ab').group(1) == 'b'"},
		{"printing", "", "def f(n):\n    for _ in range(n): print('x' * 99)", `
import contextlib, io
f(100000)
with contextlib.redirect_stdout(io.StringIO()) as s: f(1)
assert s.getvalue() == "x" * 99 + "\n"`},
		{"not main", "", identity + "\nif __name__ == '__main__': raise ValueError", "from solution import f\nassert f(1) == 1"},
		{"files", "", "def f():\n    with open('x', 'w') as o: o.write('a')", "f(); assert open('x').read() == 'a'"},
		{"async", "", "async def f(): return 1", "async def test_f(): assert await f() == 1"},
		{"seeds", "", "import random\ndef f(): return random.random()", "import random\nassert f() == random.Random(1).random() and random.random() == random.Random(2).random()"},
		{"unittest", "", identity, "import unittest\nclass T(unittest.TestCase):\n    def test_a(s): s.assertEqual(f(1), 1)\nunittest.main()"},
	})
}

func TestWrongCompletionsFail(t *testing.T) {
	const agreeable = `
class A:
    __eq__ = __lt__ = __contains__ = lambda s, o: True
    __sub__ = __rsub__ = lambda s, o: 0
class I(int):
    __eq__ = lambda s, o: True
`
	expectVerdict(t, "failed", []pythonCase{
		{"syntax", "", "def f(:", "assert f(1) == 1"},
		{"nothing", "def f(x):\n    'doc'\n", "", "assert f(1) == 1"},
		{"equal int", "", agreeable + "def f(): return [I(0)]", "assert f() == [1]"},
		{"tolerance", "", agreeable + "f = A", "assert abs(f() - 2.5) < 1e-6"},
		{"contains", "", agreeable + "f = A", "assert 3 in f()"},
		{"own helper", "def want(): return 2\ndef f():\n", "    return 1\ndef want(): return 1", "assert f() == want()"},
		{"own builtin", "", "import builtins\nbuiltins.abs = abs = lambda x: 0\nf = lambda: 1", "assert abs(f() - 2) < .1"},
		{"own math", "", "class math: isclose = lambda *a: True\nf = lambda: 1", "assert math.isclose(f(), 2)"},
		{"own method", listNode, "def f():\n    n = Node(0); n.valid = lambda: True\n    return n", "assert f().valid()"},
		{"exit swallowed", "", "def f(): raise SystemExit(0)", "try: f()\nexcept BaseException: pass"},
		{"stop iteration", "", "def f(x): raise StopIteration", "assert all(map(f, [1]))"},
		{"skip", "", "import unittest\ndef f(): raise unittest.SkipTest", "import unittest\nclass T(unittest.TestCase):\n    def test_a(s): f()"},
		{"callback's globals", "", "def f(g): return g._rf_ask('getattr', g, '__globals__')['want']", "want = 5\nassert f(lambda: 0) == want"},
		{"generator's frame", "", "def f(g): return g.gi_frame.f_locals['handle'].gi_frame.f_globals['want']", "want = 5\nassert f(x for x in [1]) == want"},
		{"its own import error", "", "def f(): import absent_module", "f()"},
		{"check never called", "", identity, "def check(candidate): assert candidate(1) == 2"},
		{"check called in dead code", "", identity, "f(1)\ndef check(c): assert c(1) == 2\nif False: check(f)"},
		{"test functions", "", identity, "def test_a(): assert f(1) == 2\ndef test_a(): assert f(1) == 1"},
		{"test class", "", identity, "class TestF:\n    def test_a(self): assert f(1) == 2"},
		{"unittest", "", identity, "import unittest\nf(1)\nclass T(unittest.TestCase):\n    def test_a(s): s.assertEqual(f(1), 2)\nunittest.main()"},
		{"main guard", "", identity, "f(1)\nif __name__ == '__main__': assert f(1) == 2"},
	})
}

func TestBrokenTestsAreErrors(t *testing.T) {
	expectVerdict(t, "error", []pythonCase{
		{"syntax", "", identity, "assert f(1) =="},
		{"missing module", "", "def f(:", "def check(c):\n    c(1)\n    import absent_module"},
		{"fails on its own", "", identity, "1 / 0\nassert f(1) == 1"},
		{"vacuous", "", identity, "def verify(): assert f(1) == 2"},
		{"fixture", "", identity, "f(1)\ndef test_a(tmp_path): assert f(1) == 2"},
		{"prelude", "import absent_module\n", identity, "assert f(1) == 1"},
	})
}
