"""Scores three completions of one task. Start `rollfarm serve` first, or set ROLLFARM_URL."""

from rollfarm import Client

task = {
    "id": "add",
    "score": {"type": "function", "entry_point": "add", "tests": "assert add(2, 3) == 5", "cpu_time": 1},
}
completions = ["def add(a, b): return a + b", "def add(a, b): return a - b", "while True: pass"]

with Client() as farm:
    tasks = farm.put_taskset("example", [task])
    for result in farm.score([{"task_id": "add", "completion": text} for text in completions], taskset=tasks):
        print(result.reward, result.verdict)
