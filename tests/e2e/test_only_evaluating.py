"""A job with `steps: 0`, on a real vLLM server that no trainer sends weights to."""

import json

import pytest
import torch
from tests.e2e.test_training_vllm import PYTHON, start
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollcall.spec import JobResult

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.skipif(not PYTHON.exists(), reason="needs vLLM")]


def test_the_replies_are_the_models_own(tmp_path):
    folder, runner = start(tmp_path, steps=0, data={"path": ""}, eval={"data": {"path": "prompts.jsonl"}})
    output, _ = runner.communicate(timeout=400)
    assert runner.returncode == 0, output
    rows = [json.loads(line) for line in (folder.samples / "eval-000000.jsonl").read_text().splitlines()]
    assert JobResult.read(folder.result).summary["eval_last"] == pytest.approx(sum(row["reward"] for row in rows) / 8)
    assert not folder.checkpoints.exists()
    model, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        reply = row["completion_ids"]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert (logits.max(-1).values - logits[range(len(reply)), reply]).max() < 0.1  # greedy, but for bf16
