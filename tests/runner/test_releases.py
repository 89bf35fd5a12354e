"""Each image gets its release's overlay and verdict, and a job judges the packages that it really finds."""

import re
import sys

import pytest
from tests.runner.test_locks import pins
from tests.support.jobs import small_job

from rollcall.cluster.state.snapshot import Snapshot
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.spec import UserError
from rollcall.spec.families import FAMILIES
from rollcall.spec.releases import FIRST_RELEASES, OVERLAYS, RELEASES, release_of, release_of_image
from rollcall_runner.models.files import fetch_model
from rollcall_runner.rollout.vllm import installed

OLD, NEW = OVERLAYS


@pytest.mark.parametrize(
    ("image", "verdict", "overlay"),
    [
        ("vllm/vllm-openai:v0.6.0", "broken", OLD),
        ("vllm/vllm-openai-rocm:v0.19.1", "broken", OLD),
        ("vllm/vllm-openai:v0.26.0-cu129", "supported", OLD),
        ("docker.io#vllm/vllm-openai:v0.36.0@sha256:" + "0" * 64, "supported", NEW),
        ("mirror.example.org/vllm/vllm-openai:v0.36.1", "supported", NEW),
        ("vllm/vllm-openai-rocm:v0.36.0", "unknown", NEW),
        ("vllm/vllm-openai:v0.34.0", "unknown", NEW),
        ("vllm/vllm-openai:v1.0.0", "unknown", NEW),
        ("vllm/vllm-openai:latest", "unknown", NEW),
        ("vllm/vllm-openai", "unknown", NEW),
        ("ghcr.io/team/own:v0.6.0", "unknown", OLD),
    ],
)
def test_an_images_row(image, verdict, overlay):
    row = release_of_image(image)
    assert ("broken" if row.fault else "supported" if row.is_supported else "unknown", row.overlay) == (
        verdict,
        overlay,
    )


def test_the_table_agrees_with_the_locks():
    for row in (row for row in RELEASES if row.is_supported):
        locked = pins(f"images/{row.overlay}")
        assert ("ai-dynamo" in locked) == row.has_dynamo
        assert locked["megatron-core"] == pins("requirements/train.txt")["megatron-core"]
        assert not locked.keys() & {"vllm", "torch", "triton", "numpy"}


def test_a_snapshot_has_each_images_lock(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / OLD).write_text("own==1")
    snapshot = Snapshot(
        Store.of_project(tmp_path),
        tmp_path,
        [Runner("node", {"executor": "slurm", "launcher": "enroot", "gpus-per-node": 8})],
        [],
    )
    snapshot.take()
    old, new = (snapshot.folder.overlay_lock(f"vllm/vllm-openai:v0.{minor}.0") for minor in (26, 36))
    assert old.read_text() == "own==1" and "megatron-core==" in new.read_text()


def install(folder, name, version, *needs):
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in needs)]
    (info / "METADATA").write_text("\n".join(lines))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_overlay", "in_image", "refused"), [("1.33", "2.8", True), ("2.7", "2.8", False), ("1.33", "1.2", False)]
)
def test_an_overlay_must_not_hide_what_vllm_needs(tmp_path, monkeypatch, in_overlay, in_image, refused):
    install(tmp_path / "overlay", "some_hub", in_overlay)
    install(tmp_path / "image", "some_hub", in_image)
    install(tmp_path / "image", "vllm", "0.36.0", "some_hub>=2.6", "absent; extra == 'audio'")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/overlay:{tmp_path}/image")
    if refused:
        with pytest.raises(UserError, match=re.escape("vLLM 0.36.0 needs some_hub>=2.6, but 1.33 hides its 2.8")):
            installed.installed_release.__wrapped__(sys.executable)
    else:
        assert installed.installed_release.__wrapped__(sys.executable).flags == ("--enable-scale-out",)


def test_an_old_torch_is_refused_before_anything_is_loaded(tmp_path, monkeypatch):
    install(tmp_path, "torch", "2.4.0+cu121")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=re.escape("needs torch>=2.11, but finds 2.4.0+cu121")):
        installed.check_packages(small_job(tmp_path, "some/model"))


def test_every_family_has_a_first_release_and_each_supported_one_trains_it():
    assert FAMILIES.keys() <= FIRST_RELEASES.keys()
    for row in (row for row in RELEASES if row.is_supported):
        release = release_of("{}.{}.0".format(*row.since))
        assert [name for name in FAMILIES if release.model_refusal(name)] == []


def test_a_job_judges_its_model_by_the_vllm_that_it_finds(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5"}')
    with pytest.raises(UserError, match=r"vLLM 0\.16 cannot run .*qwen3_5.* Use `vllm/vllm-openai:v0\.26\.0`"):
        fetch_model(small_job(tmp_path, str(tmp_path)), release_of("0.16.0+cpu"))
