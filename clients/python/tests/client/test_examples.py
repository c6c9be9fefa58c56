from support import run_example


def test_rewards(farm):
    assert run_example("python/rewards.py").splitlines() == ["1.0 passed", "0.0 failed", "0.0 timeout"]


def test_groups(farm):
    lines = sorted(run_example("python/groups.py").splitlines())
    assert lines == ["even [1.0, 0.0, 1.0, 0.0]", "odd [0.0, 1.0, 0.0, 1.0]"]


def test_forks(farm):
    assert run_example("python/forks.py").splitlines() == ["a - b 0.0", "a * b 0.0", "a + b 1.0"]
