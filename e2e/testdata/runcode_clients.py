"""Uses a farm through SandboxFusion's client and verl's scorer. The argument is its base URL."""

import importlib
import importlib.metadata
import sys

# verl's top level needs torch and Ray, and its scorer neither.
sys.path.append(str(importlib.metadata.distribution("verl").locate_file("verl/utils/reward_score")))
fusion = importlib.import_module("sandbox_fusion")
request = fusion.RunCodeRequest(
    code="open('b', 'w').write(open('a').read()); print(1)", language="python", files={"a": "aGk="}, fetch_files=["b"]
)
reply = fusion.run_code(request, endpoint=sys.argv[1], max_attempts=1)
assert (reply.status, reply.run_result.stdout, reply.files) == ("Success", "1\n", {"b": "aGk="}), reply

# The two have the same name.
for name in [name for name in sys.modules if name.startswith("sandbox_fusion")]:
    del sys.modules[name]
sys.path.insert(0, sys.path.pop())
verl = importlib.import_module("sandbox_fusion")
for code, cases, score, status in [
    ("print(int(input()) * 2)", {"inputs": ["1", "2"], "outputs": ["2", "4"]}, 1, "success"),
    ("print(2)", {"inputs": ["2", "1"], "outputs": ["4", "2"]}, 0.5, "wrong_answer"),
    ("def f(a, b): return a + b", {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "f"}, 1, "success"),
    ("1 / 0", {"inputs": [""], "outputs": [""]}, 0, "runtime_error"),
    ("while True: pass", {"inputs": [""], "outputs": [""]}, 0, "timeout"),
]:
    got, details = verl.compute_score(
        sys.argv[1] + "/run_code", None, 1024, f"```python\n{code}\n```", cases, timeout=1
    )
    assert (got, details[0]["status"]) == (score, status), (code, got, details)
