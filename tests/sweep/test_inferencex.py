"""InferenceX's real files load as they are, and give the jobs that its own generator does."""

import json
import shutil
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared/data/inferencex"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.is_dir(), reason="needs a copy of InferenceX's files")]


def test_plan_gives_exactly_its_jobs(project):
    expected = json.loads((DATA / "expected-points.json").read_text())
    jobs = project.at(DATA).plan()
    counted = ("multinode_jobs", "multinode_points", "agentic_single_node", "agentic_multinode", "jobs")
    found = {job["key"]: {"points": []} | dict.fromkeys(counted, 0) for job in jobs}
    for job in jobs:
        entry, settings = found[job["key"]], job["settings"]
        entry["jobs"] += 1
        if job["scenario"] == "agentic-coding":
            entry["agentic_multinode" if "prefill" in settings else "agentic_single_node"] += 1
        elif "prefill" in settings:
            entry["multinode_jobs"] += 1
            entry["multinode_points"] += len(settings["conc"])
        else:
            entry["points"].append([settings[name] for name in expected["point"]])
    assert found == expected["entries"]
    assert len(jobs) == len({job["id"] for job in jobs}) == 1355


def test_check_blocks_nothing_with_or_without_git(project, tmp_path):
    copy = project.at(shutil.copytree(DATA, tmp_path / "copy", copy_function=shutil.copyfile))
    copy.root.chmod(0o755)
    assert {severity for _, severity, _ in copy.found()} == {"warning", "info"}
    copy.commit()
    assert {severity for _, severity, _ in copy.found()} == {"warning", "info"}
    copy.edit("conc-list: [90]", "conc-list: [91]", "configs/nvidia-master.yaml")
    (finding,) = copy.check("--base", "HEAD")
    assert (finding["rule"], finding["severity"], finding["message"].count("`")) == ("changelog", "blocking", 2 * 3)
