import dataclasses
from pathlib import Path

import pytest
from tests.support.jobs import small_job

from rollcall.cluster.state.snapshot import Snapshot
from rollcall.cluster.state.store import Store


@pytest.mark.parametrize(
    "written", ["held-out.jsonl", "./held-out.jsonl", "../held-out.jsonl", "{root}/held-out.jsonl"]
)
def test_training_and_evaluation_data_are_read_from_the_snapshot(tmp_path, written):
    project = tmp_path / "project"
    spec, path = small_job(project, "org/name"), written.format(root=project)
    spec = dataclasses.replace(spec, settings=spec.settings | {"eval": {"data": {"path": path}}})
    files = [project / "prompts.jsonl", project / path]
    for file in files:
        file.write_text(f"the submitted {file.name}")
    snapshot = Snapshot(Store(project / "runs"), project, [], files)
    snapshot.take()
    for file in files:
        file.write_text("edited")
    spec = snapshot.rebase(spec)
    read = [Path(spec.project_dir, each["data"]["path"]).read_text() for each in (spec.settings, spec.settings["eval"])]
    assert read == ["the submitted prompts.jsonl", "the submitted held-out.jsonl"]


def test_snapshots_share_a_data_file(tmp_path):
    small_job(tmp_path, "org/name")
    copies = []
    for reward in ("one", "two"):
        (tmp_path / "my_reward.py").write_text(reward)
        snapshot = Snapshot(
            Store(tmp_path / "runs"), tmp_path, [], [tmp_path / "prompts.jsonl", tmp_path / "my_reward.py"]
        )
        snapshot.take()
        copies.append(snapshot.folder.project / "prompts.jsonl")
    assert copies[0] != copies[1]
    assert copies[0].samefile(copies[1])


@pytest.mark.parametrize("written", ["mine.jinja", "../mine.jinja"])
def test_a_chat_template_is_read_from_the_snapshot(tmp_path, written):
    project = tmp_path / "project"
    spec = small_job(project, "org/name")
    spec = dataclasses.replace(spec, settings=spec.settings | {"chat-template": written})
    (project / written).write_text("submitted")
    snapshot = Snapshot(Store(project / "runs"), project, [], [project / written])
    snapshot.take()
    (project / written).write_text("edited")
    spec = snapshot.rebase(spec)
    assert Path(spec.project_dir, spec.settings["chat-template"]).read_text() == "submitted"
