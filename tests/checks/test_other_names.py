"""Keys of verl, TRL and vime get advice that trains what their script did."""

import re
from pathlib import Path

import pytest

from rollcall.config import other_names
from rollcall.config.schema import settings_group


def names_in(schema):
    for key, each in schema.get("properties", {}).items():
        yield from (key, *(f"{key}.{inner}" for inner in names_in(each)))


KNOWN = set(names_in(settings_group("rl")))


@pytest.mark.parametrize(
    ("written", "fix", "is_a_new_name"),
    [
        ("actor_rollout_ref.rollout.n: 5", "`samples-per-prompt`?", True),
        ("tensor_model_parallel_size: 2", "`tp`?", True),
        ("rollout: {gpu_memory_utilization: 0.6}", "`gpu-memory-utilization`?", True),
        ("eval: {max_response_len: 9}", "`max-response-len`?", True),
        ("ppo_mini_batch_size: 256", "Multiply it by `samples-per-prompt`", False),
        ("reward_funcs: [a, b]", "A list would be an axis", False),
        ("epsilon: 0.2", "both `clip-low` and `clip-high`", False),
        ("loss_type: dapo", "Remove it for `dapo`", False),
        ("rollout: {tensor_model_parallel_size: 2}", "`rollout-tp`, directly in the scenario", False),
        ("actor_rollout_ref.rollout.val_kwargs.temperature: 1", "`temperature`, under `eval`", False),
        ("critic.optim.lr: 1e-5", "no critic", False),
        ("algorithm.kl_ctrl.kl_coef: 0.001", "no KL penalty", False),
        ("prompt-key: question", "`prompt-key`, under `data`", False),
        ("rollout: {temperature: 0.7}", "`temperature`, directly in the scenario", False),
    ],
)
def test_a_key_is_renamed_only_where_its_value_keeps_its_meaning(project, written, fix, is_a_new_name):
    project.edit("steps: 24", written)
    (finding,) = project.check()
    assert fix in finding["fix"] and finding["fix"].startswith("Did you mean") == is_a_new_name


def test_the_advice_names_settings_that_exist():
    named = re.findall(r"`([a-z]+[-.][a-z.-]+)[`:]", " ".join(other_names._ADVICE.values()))
    assert {*named, *other_names._OURS.values()} - KNOWN == {"dr-grpo", "token-mean", "seq-mean-token-mean"}


def test_check_answers_each_name_as_the_manual_does():
    page = (Path(__file__).parents[2] / "docs/vime.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    rows = [[re.findall(r"`([\w.-]+)", cell) for cell in row.split("|")[1:5]] for row in page.splitlines()]
    rows = [row for row in rows if any(row)]
    assert len(rows) > 15
    for *theirs, ours in rows:
        assert set(ours) <= KNOWN
        for name in (name for cell in theirs for name in cell):
            advice = other_names.advice_on(name, ("entry", "scenarios", "rl", 0), None)
            assert any(re.search(rf"[`.]{each.rpartition('.')[2]}[`:]", advice or "") for each in ours), (name, advice)


@pytest.mark.parametrize(("path", "fix"), [("${HOME}/a.parquet", "`~/a.parquet`"), ("$DATA/gsm8k", "value of `DATA`")])
def test_a_scripts_variable_in_a_path_is_named_as_the_cause(project, path, fix):
    project.edit("prompts.jsonl", f"'{path}'")
    (finding,) = project.check()
    assert fix in finding["fix"]
