import importlib.machinery
import importlib.util
import runpy
import sys
import threading
from pathlib import Path

import pytest
from support import EXAMPLES, TOKEN

SUMS = {"inputs": ["2 3\n", "2 2\n"], "outputs": ["5\n", "4\n"]}


@pytest.fixture(scope="module", autouse=True)
def verl_without_torch():
    """Skips the __init__ files above the scoring package, which load the whole trainer."""
    site = Path(importlib.util.find_spec("verl").origin).parents[1]
    for name in ["verl", "verl.utils", "verl.utils.reward_score"]:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(site / name.replace(".", "/"))]
        sys.modules[name] = importlib.util.module_from_spec(spec)


@pytest.fixture
def score(farm):
    from verl.utils.reward_score.sandbox_fusion import compute_score

    def score(code, cases=SUMS, token=TOKEN, **more):
        url = f"{farm.url}/t/{token}/run_code"
        value, details = compute_score(url, threading.Semaphore(64), 1024, f"```python\n{code}\n```", cases, **more)
        return value, [case["status"] for case in details]

    return score


def test_right_and_wrong(score):
    assert score("print(sum(map(int, input().split())))") == (1, ["success"] * 2)
    assert score("print(4)") == (0.5, ["wrong_answer", "success"])


def test_timing_out(score):
    assert score("while True: pass", timeout=1) == (0, ["timeout"] * 2)


def test_crashing(score):
    value, statuses = score("1 / 0")
    assert value == 0 and not {"api_error", "sandbox_error"} & set(statuses)


def test_calls_and_asserts(score):
    add = "def add(a, b): return a + b"
    assert score(add, {"fn_name": "add", "inputs": ["2\n3"], "outputs": ["5"]})[0] == 1
    assert score(add, {"assert_case": ["assert add(1, 1) == 2", "assert add(1, 1) == 3"]})[0] == 0.5


def test_the_token_is_checked_and_stays_out_of_logs(score, farm):
    assert score("print(4)", token="not-the-right-token") == (0, ["api_error"] * 2)
    assert score("print(4)")[0] == 0.5
    logs = (farm.folder / "serve.log").read_text() + (farm.folder / "state/audit.jsonl").read_text()
    assert TOKEN not in logs and "not-the-right-token" not in logs


def test_the_example(farm, capsys):
    runpy.run_path(str(EXAMPLES / "verl/try_reward.py"))
    assert capsys.readouterr().out.splitlines()[:3] == ["a + b scores 1.0", "a * b scores 0.5", "a - b scores 0.0"]
