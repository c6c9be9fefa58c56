import pytest
from support import ANSWER, TOKEN, Farm, half

from rollfarm import Client, FarmError, FarmUnavailable


def sums(tasks, rollouts, command="echo 1", **more):
    listed = [{"id": f"t{n}", "score": {"type": "answer", "expected": n}} for n in range(tasks)]
    return {"tasks": listed, "agent": {"command": command}, "rollouts": rollouts, **more}


def ids(pages):
    return [result.rollout_id for page in pages for result in page.results]


def test_a_job_is_submitted_once_although_the_answer_is_lost(proxy):
    proxy.faults = [half]
    job = proxy.client.wait(proxy.client.submit(sums(2, 2, "echo 1 # \U0001f600", name="once")))
    assert (job.state, job.rows, job.scored, job.passed, job.summary["mean_reward"]) == ("finished", 4, 4, 2, 0.5)
    assert list(proxy.client.jobs(name="once")) == [job]


def test_a_bad_job_says_where(client):
    with pytest.raises(FarmError, match=r"job.yaml:3:1: rollout"):
        client.submit("tasks: [{score: {type: answer, expected: 1}}]\nagent: nop\nrollout: 2\n")
    with pytest.raises(FarmError) as caught:
        client.job("../workers")
    assert caught.value.status == 404


def test_cancel_and_retry(client):
    job = client.submit(sums(1, 2, "sleep 600"))
    with pytest.raises(TimeoutError, match="0 of 2 rows"):
        client.wait(job, timeout=0.1)
    client.cancel(job)
    assert client.wait(job).state == "cancelled"
    rows = [row for page in client.results(job) for row in page.results]
    assert [(row.status, row.reward) for row in rows] == [("cancelled", None)] * 2
    assert client.retry(job).raw["generation"] == 1
    client.wait(client.cancel(job))


def test_results_survive_broken_connections_and_a_saved_cursor(proxy, client):
    job = client.submit(sums(3, 4))
    proxy.faults = [half, None, (503, {}), half]
    pages = proxy.client.results(job, limit=3, columns=["sample"])
    before = [next(pages), next(pages)]
    after = list(client.results(job.id, cursor=before[-1].cursor))
    assert len(ids(before + after)) == len(set(ids(before + after))) == 12 and not proxy.faults
    assert all(row.reward == (row.task_id == "t1") for page in before + after for row in page.results)
    assert "stdout" not in before[0].results[0].raw
    assert list(client.results(job, cursor=after[-1].cursor)) == []


@pytest.mark.parametrize("rollouts", [1, 3])
def test_groups_are_whole(client, rollouts):
    job = client.submit(sums(4, rollouts))
    first = next(client.groups(job))
    groups = [first, *client.groups(job, cursor=first.cursor)]
    found = sorted(sorted((row.task_id, row.sample) for row in group.results) for group in groups)
    assert found == [[(f"t{task}", sample) for sample in range(rollouts)] for task in range(4)]


def test_results_outlast_a_killed_farm_and_a_lost_sandbox_earns_nothing(tmp_path):
    with Farm(tmp_path, "--lease", "6s") as farm, Client(farm.url, token=TOKEN) as client:
        pages = client.results(client.submit(sums(2, 10, "sleep 0.1; echo 1"), concurrency=2), limit=2)
        box = client.sandbox(task=ANSWER)
        first = next(pages)
        farm.kill()
        farm.start()
        seen = ids([first, *pages])
        with box:
            with pytest.raises(FarmUnavailable) as caught:
                box.exec("true")
            assert caught.value.kind == "sandbox_lost" and box.score().reward is None
    assert len(seen) == len(set(seen)) == 20
