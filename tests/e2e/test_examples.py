"""The example projects, as `init` copies them. Stand-in models lie in the Hub's cache under the real names."""

import json
import os
import shutil
import sys
import tempfile

import pytest
from benchmarks import example_curves
from tests.support.hub import reread_hub_variables
from tests.support.manual import REPO
from tests.support.models import tiny_model
from tests.support.project import REVISION, project  # noqa: F401

from rollcall.api.starter import EXAMPLES

pytestmark = pytest.mark.slow
QWEN3_4B = {
    **{"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "hidden_size": 2560, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 9728, "tie_word_embeddings": True},
    **{"max_position_embeddings": 40_960, "eos_token_id": 0},
}
WITHOUT_THINKING = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A tiny model whose tokenizer has learnt the examples' words, so that their prompts fit their limits."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    files = [path for pattern in ("*.jsonl", "*.jinja", "*.py") for path in (REPO / "examples").rglob(pattern)]
    words = ByteLevelBPETokenizer()
    words.train(list(map(str, files)), 2000, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False)
    folder = tiny_model(tmp_path_factory.mktemp("stand-in"), vocab_size=words.get_vocab_size())
    words.save(str(folder / "tokenizer.json"))
    template = (REPO / "examples/warehouse/template.jinja").read_text() + WITHOUT_THINKING
    options = {"eos_token": "<|im_end|>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **options).save_pretrained(folder)
    return folder


@pytest.fixture
def user(project, stand_in, tmp_path, monkeypatch):  # noqa: F811
    for name in ("HuggingFaceTB--SmolLM2-135M-Instruct", "Qwen--Qwen3-4B"):
        project.write(f"../hf/hub/models--{name}/refs/main", REVISION)
        snapshot = shutil.copytree(stand_in, tmp_path / f"hf/hub/models--{name}/snapshots/{REVISION}")
    (snapshot / "config.json").write_text(json.dumps(QWEN3_4B))
    reread_hub_variables(monkeypatch)
    return project


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_fresh_copy_checks_tries_and_would_be_queued(user, tmp_path, name):
    copy = user.at(tmp_path / name)
    assert copy.run("init", "--example", name).status == 0
    copy.commit()
    assert {finding["rule"] for finding in copy.check()} <= {"image-pullable", "fit"}
    assert [job["gpus"] > 0 for job in copy.plan()] == [False, True, True]
    tried = copy.run("try", "*-cpu-*", "*-h100-*")
    assert tried.status == 0 and "note:" not in tried.out, tried
    queued = copy.run("submit", f"qwen3-bf16-h100-vllm-{name}", "--dry-run", "--offline")
    assert queued.status == 0 and "--gres=gpu:" in queued.out and "[fit]" not in queued.out + queued.err, queued


def test_the_cpu_entries_train_two_steps_and_are_drawn(user, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", os.fspath(tempfile.gettempdir()))  # so that the benchmark's change is undone
    small = ["steps=2", "prompts-per-step=2", "max-response-len=8", "eval.max-prompts=2"]
    monkeypatch.setattr(sys, "argv", ["curves", str(tmp_path / "curves"), "--runner", "cpu", "--set", *small])
    with pytest.raises(SystemExit) as stop:
        example_curves.main()
    assert stop.value.code == 1  # all have run, and random weights learn nothing
    curves = json.loads((tmp_path / "curves/curves.json").read_text())
    assert [(len(its["training"]), list(its["held_out"])) for its in curves.values()] == [(2, ["0", "2"])] * 3
    assert "warehouse: SmolLM2-135M-Instruct" in (tmp_path / "curves/curves.svg").read_text()
    logged = {
        "math": {"rollout/sums/share", "rollout/stories/share", "eval/stories/pass_at_4"},
        "code": {"reward/tests_timed_out"},
        "warehouse": {"reward/found"},
    }
    for name, metrics in logged.items():
        (path,) = (tmp_path / "curves" / name).glob("runs/*/metrics.jsonl")
        assert metrics <= {key for line in path.read_text().splitlines() for key in json.loads(line)}
