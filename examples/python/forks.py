"""Forks a sandbox in mid-episode, tries another ending in each copy, and grades them all."""

from rollfarm import Client

task = {
    "prompt": "Finish add() in calc.py.",
    "score": {"type": "script", "run": "python3 -c 'from calc import add; assert add(2, 3) == 5'"},
}
endings = ["a - b", "a * b", "a + b"]

with Client() as farm, farm.sandbox(task=task) as sandbox:
    sandbox.write("calc.py", "def add(a, b):\n")
    for fork, ending in zip(sandbox.fork(len(endings)), endings, strict=True):
        with fork:
            fork.exec(f"echo '    return {ending}' >> calc.py")
            print(ending, fork.score().reward)
