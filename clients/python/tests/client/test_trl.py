"""The adapters, called as the trainer calls them. tests/models has the trainer itself."""

import asyncio
import contextlib
import inspect
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from support import ADD, ANSWER, RIGHT, WRONG

from rollfarm import AsyncClient, Client, FarmError
from rollfarm.trl import Environment, async_reward, reward


def chat(role, text):
    return [{"role": role, "content": text}]


def call(function, prompt, completions, **row):
    columns = {name: [cell] * len(completions) for name, cell in row.items()}
    prompts, tokens = [prompt] * len(completions), [[1]] * len(completions)
    state = SimpleNamespace(global_step=7)
    return function(prompts=prompts, completions=completions, completion_ids=tokens, trainer_state=state, **columns)


def test_tasks_by_id_with_run_and_step(proxy):
    function = reward(proxy.client.put_taskset("adding", [ADD]), run="grpo", client=proxy.client)
    assert call(function, "Add.", [RIGHT, WRONG], task_id="add", level=3) == [1, 0]
    sent = json.loads(proxy.requests[-1][2])
    assert (sent["run"], sent["step"], sent["items"][0]) == ("grpo", 7, {"task_id": "add", "completion": RIGHT})
    with pytest.raises(ValueError, match="id_column"):
        call(function, "Add.", [RIGHT], name="add")


def test_tasks_from_columns(farm):
    answers = [chat("assistant", "It is 4."), chat("assistant", "It is 5.")]
    assert call(reward(), chat("user", "2 + 2?"), answers, question="2 + 2?", answer="#### 4") == [1, 0]
    assert call(reward(), chat("user", "2 + 2?"), answers, expected=5, cases=None) == [0, 1]
    assert call(reward(defaults={"columns": {"expected": "gold"}}), "2 + 2?", answers, gold="4") == [1, 0]
    assert call(reward(), "Add.", [RIGHT, WRONG], task=ADD) == [1, 0]
    humaneval = {"entry_point": "add", "test": "def check(f): assert f(2, 3) == 5"}
    assert call(reward(), "def add(a, b):\n", ["    return a + b", "    return a"], **humaneval) == [1, 0]


def test_a_prompt_that_is_not_humanevals_code_earns_no_zero(farm):
    humaneval = {"entry_point": "add", "test": "def check(f): assert f(2, 3) == 5"}
    with pytest.raises(ValueError, match="taskset"):
        call(reward(), chat("user", "Finish this, please:\ndef add(a, b):\n"), [RIGHT], **humaneval)


def test_a_fault_is_none_and_is_logged(farm):
    logged = {}
    tests = ["assert add(2, 3) == 5", "import no_such_module\nassert add(2, 3)"]
    columns = {"entry_point": ["add"] * 2, "tests": tests, "log_metric": logged.__setitem__}
    assert reward()(prompts=["Add."] * 2, completions=[RIGHT] * 2, log_extra=logged.__setitem__, **columns) == [1, None]
    assert logged == {"rollfarm/unscored": 0.5, "verdict": ["passed", "error"]}


def test_both_functions_are_recognised_and_can_be_pickled(farm):
    blocking, asynchronous = pickle.loads(pickle.dumps([reward(), async_reward()]))
    assert inspect.iscoroutinefunction(asynchronous) and not inspect.iscoroutinefunction(blocking)
    assert asyncio.run(call(asynchronous, "", [RIGHT, WRONG], task=ADD)) == [1, 0]
    assert call(blocking, "", [RIGHT], task=ADD) == [1]


def test_slips_are_refused_at_once():
    with pytest.raises(ValueError, match="defaults would do nothing"):
        reward("sums", defaults={"score": {"extract": "boxed"}})
    with pytest.raises(TypeError, match="rollfarm.Client"):
        reward(client="http://localhost")
    assert reward().__name__ == pickle.loads(pickle.dumps(async_reward())).__name__ == "rollfarm"


def test_each_episode_is_fresh(client):
    environment = Environment(client.put_taskset("answers", [ANSWER]), timeout=1)
    assert environment.reset(prompt=chat("user", ""), task_id="answer") == ANSWER["prompt"]
    environment.write_file("answer.txt", "4")
    assert environment.shell("echo 2 >> answer.txt; echo no >&2; exit 3") == "no\n\n[exit code 3]"
    assert environment.read_file("answer.txt") == "42\n"
    assert environment.get_reward() == 1
    assert environment.reset(prompt=chat("user", "Go."), task_id="answer") is None
    assert environment.shell("ls; sleep 600") == "\n[timeout]"
    assert environment.get_reward() == 0


def test_only_the_farms_fault_takes_an_episodes_reward(proxy):
    environment = Environment(client=proxy.client)
    environment.reset(prompt="Go.", task=ANSWER)
    for mistake in ["", "a\0b", "x" * 2_000_000, 7]:
        with contextlib.suppress(FarmError, TypeError):
            environment.shell(mistake)
    for mistake in ["", "missing", "a\0b", "x" * 100_000, "/dev/zero", "/etc"]:
        with pytest.raises((FarmError, OSError, ValueError)):
            environment.read_file(mistake)
    assert environment.get_reward() == 0

    environment.reset(prompt="Go.", task=ANSWER)
    proxy.faults = [(503, {})]
    with pytest.raises(FarmError):
        environment.shell("echo 42 > answer.txt")
    assert environment.get_reward() is None


@pytest.mark.parametrize(
    "wreck", ["rm -rf /usr/bin /bin", "kill -9 -1", "rm -rf $PWD", "mkfifo pipe; ln -sf pipe answer.txt"]
)
def test_an_episode_that_wrecks_its_sandbox_earns_zero(farm, wreck):
    environment = Environment(client=Client(patience=1), timeout=5)
    environment.reset(prompt="Go.", task=ANSWER)
    steps = [("shell", wreck), ("read_file", "answer.txt"), ("write_file", "answer.txt", "41"), ("shell", "true")]
    for tool, *arguments in steps:
        with contextlib.suppress(FarmError, OSError):
            getattr(environment, tool)(*arguments)
    assert environment.get_reward() == 0


def test_a_trainer_that_cannot_drop_a_completion_gets_its_groups_mean(farm):
    task = {"id": "add", "score": {"type": "answer", "expected": 5, "extract": "boxed"}}
    function = reward()
    score = AsyncClient.score

    async def faulty(*args, **kwargs):
        results = await score(*args, **kwargs)
        return [replace(result, reward=None) if result.completion == "fault" else result for result in results]

    with mock.patch.object(AsyncClient, "score", faulty):
        completions = [r"\boxed{5}", "fault", r"\boxed{4}", r"\boxed{5}", "fault", "fault"]
        rewards = function(prompts=list("aaabbc"), completions=completions, completion_ids=[[1]] * 6, task=[task] * 6)
    assert rewards == [1, 0.5, 0, 1, 1, None]
