"""An Inspect task whose tools run on a farm, in the environment of rollfarm.yaml.

Usage: inspect eval count_lines.py --model PROVIDER/MODEL
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python


@task
def count_lines() -> Task:
    sample = Sample("How many lines has data.txt?", target="37", files={"data.txt": "line\n" * 37})
    return Task(
        dataset=[sample],
        solver=[use_tools(bash(timeout=30), python(timeout=30)), generate()],
        scorer=match(numeric=True),
        sandbox="rollfarm",
    )
