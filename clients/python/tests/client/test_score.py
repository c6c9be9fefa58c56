import asyncio
import json
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ADD, RIGHT, WRONG, half

from rollfarm import AsyncClient, FarmError

BROKEN = {"score": {"type": "function", "entry_point": "add", "tests": "import no_such_module\nassert add(1, 1)"}}


def items(*completions):
    return [{"task": ADD, "completion": completion} for completion in completions]


def rewards(results):
    return [result.reward for result in results]


def test_rewards_come_in_order_and_a_fault_is_none(client):
    slow = "import time; time.sleep(0.3)\n" + RIGHT
    chat = [{"role": "assistant", "content": f"```python\n{RIGHT}\n```"}]
    results = client.score([*items(slow, WRONG, chat), {"task": BROKEN, "completion": RIGHT}])
    assert rewards(results) == [1, 0, 1, None]
    assert [result.index for result in results] == [0, 1, 2, 3]
    assert type(results[0].reward) is float and results[0].raw["runtime"] == "namespace"
    assert results[3].status == "error" and results[3].error and results[3].passed is None
    assert client.score([]) == []


def test_a_result_does_not_wait_for_a_slower_one(client):
    never = "import time; time.sleep(600)"
    results = client.score_as_completed(items(never, RIGHT), deadline=3)
    assert [(result.index, result.reward) for result in results] == [(1, 1), (0, None)]


def test_tasksets_are_versioned(client):
    first = client.put_taskset("sums", [{"id": 7, "question": "2 + 2?", "answer": "#### 4"}])
    second = client.put_taskset("sums", iter([{"id": 7, "question": "2 + 3?", "answer": "#### 5"}]))
    item = [{"task_id": 7, "completion": "It is 4."}]
    assert rewards(client.score(item, taskset=first)) == [1]
    assert rewards(client.score(item, taskset="sums")) == [0]
    assert client.taskset(first.ref) == first and second.tasks == 1 and second in client.tasksets()


def test_bad_input_is_named(client):
    with pytest.raises(FarmError, match=r"items\[1\]") as caught:
        client.score([*items(RIGHT), {"task": {"score": {"type": "nonsense"}}, "completion": ""}])
    assert type(caught.value) is FarmError and caught.value.status == 422
    with pytest.raises(TypeError, match="bytes cannot be sent"):
        client.score(items(b"bytes"))


def test_odd_text_survives(client):
    text = "\x85\u2028\x0b\U0001f600 #### 4"
    task = {"question": "?", "answer": "#### 4"}
    results = client.score([{"task": task, "completion": text}, {"task": task, "completion": "\ud800 #### 4"}])
    assert rewards(results) == [1, 1] and results[0].completion == text


def test_a_broken_answer_is_resumed_under_the_same_key(proxy):
    proxy.faults = [half, lambda _: b""]
    results = list(proxy.client.score_as_completed(items(*[RIGHT, WRONG] * 4)))
    assert sorted((result.index, result.reward) for result in results) == list(enumerate([1, 0] * 4))
    assert len(proxy.requests) == 3 and len({body for _, _, body in proxy.requests}) == 1
    proxy.client.score(items(RIGHT))
    assert len({json.loads(body)["idempotency_key"] for _, _, body in proxy.requests}) == 2


def test_a_key_gives_the_same_results(client):
    first, again = (client.score(items(RIGHT), key="once")[0] for _ in range(2))
    assert first.raw["started_at"] == again.raw["started_at"]
    with pytest.raises(FarmError) as caught:
        client.score(items(WRONG), key="once")
    assert caught.value.status == 409


def test_an_async_client_serves_several_loops(farm):
    client = AsyncClient()

    async def both():
        async with client:
            return await asyncio.gather(client.score(items(RIGHT)), client.score(items(WRONG)))

    for _ in range(2):
        assert [rewards(results) for results in asyncio.run(both())] == [[1], [0]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_blocking_client_works_in_threads_loops_forks_and_pickles(client):
    def check(client=client):
        assert rewards(client.score(items(RIGHT, WRONG))) == [1, 0]

    async def in_a_loop():
        check()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [client] * 4))
    asyncio.run(in_a_loop())
    check(pickle.loads(pickle.dumps(client)))
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check()


def test_completions_of_one_task_without_an_id_face_the_same_tests(client):
    tests = "import random\nprint(random.random())\nassert add(2, 3) == 5"
    item = {"task": {"entry_point": "add", "tests": tests}, "completion": RIGHT}
    first, second = client.score([item, item])
    assert "0." in first.grader_output and first.grader_output == second.grader_output


def test_one_value_is_not_taken_apart_as_a_list(client):
    with pytest.raises(TypeError, match="items must be a list, not a dict"):
        client.score({"task": ADD, "completion": RIGHT})
    with pytest.raises(TypeError, match="rollfarm taskset NAME FILE"):
        client.put_taskset("humaneval", "HumanEval.jsonl")
    with pytest.raises(TypeError, match="columns must be a list, not a str"):
        list(client.results("job", columns="reward"))
