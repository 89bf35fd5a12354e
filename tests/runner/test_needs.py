import dataclasses
import re

import pytest
from tests.support.jobs import small_job

from rollcall_runner import needs

VLLM = {"engine": "vllm"}
SMG = VLLM | {"router": "random", "router-program": "smg"}


@pytest.fixture(autouse=True)
def no_other_python(monkeypatch):
    for name in ("ROLLCALL_VLLM_PYTHON", "ROLLCALL_ROUTER_PYTHON"):
        monkeypatch.delenv(name, raising=False)


def unmet(spec, **fields):
    return " ".join(needs.unmet_needs(dataclasses.replace(spec, **fields)))


@pytest.mark.parametrize(
    ("absent", "rollout", "framework", "message"),
    [
        ("vllm", {}, "vllm", "^$"),
        ("megatron", {}, "vllm", "lacks megatron. Install Rollcall's `train` extra"),
        ("vllm", VLLM, "vllm", "lacks vLLM. .*engine: embedded.*`vllm` extra: pip install .*train,vllm"),
        ("dynamo", VLLM, "dynamo-vllm", "Install `ai-dynamo`"),
        ("smg", SMG, "vllm", "Install `smg`"),
    ],
)
def test_a_job_without_a_container_needs_its_packages_here(tmp_path, monkeypatch, absent, rollout, framework, message):
    monkeypatch.setattr(needs, "_is_installed", lambda name: name != absent)
    spec = small_job(tmp_path, "some/model", rollout={"engine": "embedded"} | rollout)
    assert re.search(message, unmet(spec, framework=framework))


def test_only_a_rewards_certain_imports_count_and_only_without_a_container(tmp_path):
    spec = small_job(tmp_path, "some/model")
    (tmp_path / "beside.py").touch()
    source = "import json, beside\nfrom absent.part import x\ntry: import optional\nexcept ImportError: pass\n"
    (tmp_path / "my_reward.py").write_text(source)
    assert re.fullmatch(r"\S+my_reward.py:2 imports `absent`, [^`]+", unmet(spec))
    assert unmet(spec, image="vllm/vllm-openai:v0.26.0") == ""


def test_vllms_image_gets_dynamo_and_smg_only_from_an_overlay(tmp_path):
    spec = dataclasses.replace(small_job(tmp_path, "some/model", rollout=SMG), framework="dynamo-vllm")
    assert re.findall("images add (.*?)`", unmet(spec, image="vllm/vllm-openai:v0.26.0")) == ["smg"]
    assert re.search("`smg`.*`ai-dynamo`", unmet(spec, image="vllm/vllm-openai:v0.36.0"))
    assert unmet(spec, image="ghcr.io/team/own:1") == ""
    (tmp_path / "images").mkdir()
    (tmp_path / "images/overlay-requirements.txt").write_text("smg==1.13 \\\nai_dynamo==1.4.2\n")
    assert unmet(spec, image="vllm/vllm-openai:v0.26.0") == ""


@pytest.mark.parametrize("lock", ["smg==1.13\n".encode("utf-8-sig"), "smg==1.13\n".encode("utf-16"), b"smg[all]==1.13"])
def test_a_lock_is_read_as_check_reads_it(tmp_path, lock):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/overlay-requirements.txt").write_bytes(lock)
    assert unmet(small_job(tmp_path, "some/model", rollout=SMG), image="vllm/vllm-openai:v0.26.0") == ""


@pytest.mark.parametrize(("executor", "refused"), [("local", True), ("slurm", False)])
def test_a_local_gpu_job_needs_a_gpu_here(tmp_path, monkeypatch, executor, refused):
    monkeypatch.setattr(needs, "_has_gpu", lambda: False)
    spec = small_job(tmp_path, "some/model", gpus=1)
    assert ("needs a GPU" in unmet(spec, provenance={"runner": {"executor": executor}})) == refused
