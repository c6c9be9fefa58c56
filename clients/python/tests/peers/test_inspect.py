import sys

import httpx
import pytest
from inspect_ai import eval
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.util import OutputLimitExceededError
from support import EXAMPLES, TOKEN, run

from rollfarm.inspect import RollfarmSandbox


def counter(messages, *_):
    """A model that counts the lines with a tool, and answers what the tool said."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "pwd; wc -l < data.txt"})
    output.usage = ModelUsage()  # or Inspect fetches a tokenizer to count with
    return output


def evaluate(model, logs, monkeypatch):
    monkeypatch.chdir(EXAMPLES / "inspect")
    model = get_model("mockllm/model", custom_outputs=model, memoize=False)
    [log] = eval("count_lines.py", model=model, log_dir=str(logs), display="none")
    return log


def test_inspect_finds_the_provider_by_its_entry_point():
    find = "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv as f; print(f('rollfarm').__name__)"
    assert run(sys.executable, "-c", find) == "RollfarmSandbox\n"


def test_the_example(farm, tmp_path, monkeypatch):
    log = evaluate(counter, tmp_path, monkeypatch)
    assert log.status == "success", log.error
    assert log.samples[0].output.completion.split() == ["/work", "37"]
    assert log.results.scores[0].metrics["accuracy"].value == 1
    listed = httpx.get(f"{farm.url}/v1/sandboxes", headers={"Authorization": f"Bearer {TOKEN}"}).json()
    assert listed["sandboxes"] == []


def test_a_fault_of_the_farm_is_an_error_and_not_a_wrong_answer(proxy, tmp_path, monkeypatch):
    def unlucky(messages, *_):
        proxy.faults.append((503, {}))
        return counter(messages)

    monkeypatch.setenv("ROLLFARM_URL", proxy.address)
    log = evaluate(unlucky, tmp_path, monkeypatch)
    assert log.status == "error" and "503" in log.error.message and not log.samples[0].scores


@pytest.mark.anyio
async def test_too_much_output_is_not_passed_off_as_whole(farm):
    environments = await RollfarmSandbox.sample_init("output", None, {})
    with pytest.raises(OutputLimitExceededError):
        await environments["default"].exec(["head", "-c", "11M", "/dev/zero"])
    await RollfarmSandbox.sample_cleanup("output", None, environments, False)


@pytest.mark.anyio
async def test_configurations(farm, image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nCOPY Dockerfile /kept\n")
    (tmp_path / "built.yaml").write_text("image: {dockerfile: Dockerfile, context: .}")
    (tmp_path / "compose.yaml").write_text("services: {default: {}}")
    for name in ["Dockerfile", "built.yaml"]:
        environments = await RollfarmSandbox.sample_init("built", str(tmp_path / name), {})
        assert (await environments["default"].read_file("/kept")).startswith("FROM ")
        await RollfarmSandbox.sample_cleanup("built", None, environments, False)
    with pytest.raises(ValueError, match="Compose"):
        await RollfarmSandbox.sample_init("compose", str(tmp_path / "compose.yaml"), {})
