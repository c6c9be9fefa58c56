"""Tries verl's own scoring function on a farm, and prints the one setting that a training run needs."""

import os

from verl.utils.reward_score.sandbox_fusion import compute_score

farm = os.environ.get("ROLLFARM_URL", "http://127.0.0.1:7433")
# verl sends no headers, so a token goes in the path.
token = os.environ.get("ROLLFARM_TOKEN")
url = f"{farm}/t/{token}/run_code" if token else f"{farm}/run_code"

cases = {"inputs": ["2 3\n", "2 2\n"], "outputs": ["5\n", "4\n"]}
for operator in "+*-":
    completion = f"```python\na, b = map(int, input().split())\nprint(a {operator} b)\n```"
    score, _ = compute_score(url, None, 1024, completion, cases)
    print(f"a {operator} b scores {score}")

print(f"reward.sandbox_fusion.url={farm}{'/t/$ROLLFARM_TOKEN' if token else ''}/run_code")
