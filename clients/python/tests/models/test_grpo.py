"""TRL's own trainer, on the examples, with a real farm."""

import json
import runpy
import sys

import pytest
import torch
from support import EXAMPLES
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl.chat_template_utils import qwen3_chat_template

from rollfarm import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def train(farm, tmp_path, monkeypatch):
    def train(example, model, steps):
        monkeypatch.setattr(sys, "argv", [example, str(model), str(steps)])
        trainer = runpy.run_path(str(EXAMPLES / "trl" / example))["trainer"]
        before = AutoModelForCausalLM.from_pretrained(model, dtype=trainer.model.dtype).state_dict()
        after = trainer.model.state_dict()
        assert trainer.state.global_step == steps
        assert all(weights.isfinite().all() for weights in after.values())
        assert any(not torch.equal(before[name], after[name]) for name in before), "no weight moved"
        logs = trainer.state.log_history[:steps]
        assert any(log["grad_norm"] > 0 for log in logs)
        return logs

    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    return train


def test_steps_with_rewards_from_the_farm(train, monkeypatch):
    answers, score = [], AsyncClient.score

    async def watched(*args, **kwargs):
        answers.append(await score(*args, **kwargs))
        return answers[-1]

    monkeypatch.setattr(AsyncClient, "score", watched)
    logs = train("train.py", MODEL, 2)
    assert len(answers) == 2
    for step, (results, log) in enumerate(zip(answers, logs, strict=True)):
        print([(result.task_id, result.completion, result.reward) for result in results])
        assert {(result.status, result.raw["runtime"], result.raw["step"]) for result in results} == {
            ("scored", "namespace", step)
        }
        assert log["rewards/rollfarm/mean"] == pytest.approx(sum(result.reward for result in results) / 16)
    assert {result.reward for results in answers for result in results} == {0, 1}


def test_a_step_with_tools_in_sandboxes(train, tmp_path, monkeypatch):
    """No model that is quick on a CPU calls tools, so a tiny one's sampling is scripted. All else is real."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.save_pretrained(tmp_path / "tiny")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(tmp_path / "tiny")
    commands = ["wc -l < data.txt | tee count.txt", "echo 0 | tee count.txt", "true", "wc -c < data.txt > count.txt"]
    calls = [json.dumps({"name": "shell", "arguments": {"command": command}}) for command in commands]
    turns = [[f"<tool_call>\n{call}\n</tool_call>" for call in calls], ["Done."] * 4]

    def generate(self, input_ids, **_):
        texts = [text + tokenizer.eos_token for text in turns.pop(0)]
        said = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, said.input_ids], dim=1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    [log] = train("train_tools.py", tmp_path / "tiny", 1)
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (1, 0)
    assert log["rewards/Environment/mean"] == 0.25 and not turns
