"""Trains a small model to finish Python functions, with rewards from a farm. It needs no GPU.

Usage: python train.py [MODEL [STEPS]]
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollfarm.trl import reward

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20

# These are HumanEval's columns, which the farm knows.
rows = [
    {
        "task_id": name,
        "prompt": f"def {name}(a, b):\n    return",
        "entry_point": name,
        "test": f"def check(f):\n    assert f(7, 3) == {value}",
    }
    for name, value in {"total": 10, "difference": 4, "product": 21, "remainder": 1}.items()
]

trainer = GRPOTrainer(
    model=model,
    reward_funcs=reward(run="trl-example"),
    train_dataset=Dataset.from_list(rows),
    args=GRPOConfig(
        "out/trl",
        max_steps=steps,
        num_generations=8,
        per_device_train_batch_size=16,
        max_completion_length=3,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    ),
)
trainer.train()
