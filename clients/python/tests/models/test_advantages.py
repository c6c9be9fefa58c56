"""What TRL's own trainers make of a fault of the farm, beside a second reward function."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from support import ANSWER
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen3_chat_template

from rollfarm import AsyncClient
from rollfarm.trl import Environment, async_reward, reward

ROW = {"prompt": [{"role": "user", "content": "2 + 2?"}], "task": {"score": {"type": "answer", "expected": "4"}}}
SETTINGS = {"num_generations": 4, "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False, "report_to": []}


def style(completions, **_):
    return [0.5, 0.5, 0.5, 0.25]


@pytest.fixture
def advantages(farm, tmp_path, monkeypatch):
    """Returns those of one group, whose sampling is scripted."""
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", padding_side="left")
    tokenizer.chat_template = qwen3_chat_template
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def generate(self, input_ids, **_):
        said = tokenizer([text + tokenizer.eos_token for text in "4546"], return_tensors="pt")
        return torch.cat([input_ids, said.input_ids], dim=1)

    def advantages(kind, config, row=ROW, **arguments):
        args = config(str(tmp_path / "out"), **SETTINGS)
        trainer = kind(str(tmp_path), args=args, train_dataset=Dataset.from_list([row]), **arguments)
        trainer.model.train()
        return trainer._generate_and_score_completions([dict(row) for _ in range(4)])["advantages"].tolist()

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    return advantages


@pytest.mark.parametrize("function", [reward, async_reward])
@pytest.mark.parametrize("trainer", [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)], ids=["GRPO", "RLOO"])
def test_an_unscored_completion_leaves_its_group(advantages, monkeypatch, function, trainer):
    score = AsyncClient.score

    async def faulty(*args, **kwargs):
        results = await score(*args, **kwargs)
        return [*results[:2], replace(results[2], reward=None), results[3]]

    monkeypatch.setattr(AsyncClient, "score", faulty)
    left_out = advantages(*trainer, reward_funcs=lambda **_: [1.5, 0.5, None, 0.25])
    assert advantages(*trainer, reward_funcs=[function(), style]) == pytest.approx(left_out)
    assert left_out[2] == 0


def test_an_unscored_episode_leaves_its_group(advantages):
    class Unlucky(Environment):
        episodes = 0

        def get_reward(self):
            Unlucky.episodes += 1
            if Unlucky.episodes == 3:
                self._sandbox.destroy()  # as if its worker had died
            return super().get_reward()

    left_out = advantages(GRPOTrainer, GRPOConfig, reward_funcs=lambda **_: [0.5, 0.5, None, 0.25])
    row = ROW | {"task": ANSWER}
    got = advantages(GRPOTrainer, GRPOConfig, row, reward_funcs=style, environment_factory=Unlucky)
    assert got == pytest.approx(left_out)
