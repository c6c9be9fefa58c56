"""Trains a model that calls tools: each rollout works in a sandbox, and the task's hidden grader scores what it left.

Usage: python train_tools.py [MODEL [STEPS]]
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollfarm.trl import Environment

model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen3-0.6B"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20

rows = [
    {
        "prompt": [{"role": "user", "content": "Count the lines of data.txt, and write the number to count.txt."}],
        "task": {
            "files": {"data.txt": "line\n" * lines},
            "score": {"type": "script", "run": f'test "$(cat count.txt)" -eq {lines}'},
        },
    }
    for lines in range(20, 40)
]

trainer = GRPOTrainer(
    model=model,
    environment_factory=Environment,
    train_dataset=Dataset.from_list(rows),
    args=GRPOConfig(
        "out/trl-tools",
        max_steps=steps,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=256,
        chat_template_kwargs={"enable_thinking": False},
        logging_steps=1,
        save_strategy="no",
        bf16=False,
    ),
)
trainer.train()
