"""The release itself writes a project, with jobs in every state. Today's code and a made-up next one then use it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.fake_slurm import FakeSlurm
from tests.support.sweeps import LOCAL, OWN_CODE, SCRIPTED_RUNNER, SLURM, SweepProject, gated

REPOSITORY = Path(__file__).parents[2]
TODAY = ":".join([str(SCRIPTED_RUNNER), *OWN_CODE])
SCENARIOS = [
    {"name": "finished", "lr": 1e-2},
    {"name": "misjudged", "lr": 2e-2, "reward": "math"},
    {"name": "failed", "lr": 3e-2, "rollout": {"extra-args": ["fail=It broke."]}},
    {"name": "cancelled", "lr": 4e-2},
    {"name": "pending", "lr": 5e-2},
    *gated(passing=True),
]


@pytest.fixture
def next_version(tmp_path):
    """Today's code with a further setting and a further runner key. Its host modules have all moved since."""
    package = tmp_path / "next/deploy/rollcall"
    shutil.copytree(REPOSITORY / "deploy/rollcall", package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "next/images").symlink_to(REPOSITORY / "images")
    for name in ("rl-settings", "runner"):
        path = package / f"config/schemas/{name}.schema.json"
        schema = json.loads(path.read_text())
        schema["properties"]["made-up"] = {"description": "Made up.", "type": "integer", "default": 7}
        path.write_text(json.dumps(schema))
    runner = package / "config/runner.py"
    runner.write_text(runner.read_text().replace("    arch: str", "    made_up: int = 7\n    arch: str"))
    return ":".join([str(SCRIPTED_RUNNER), str(package.parent), *OWN_CODE])


class Cluster:
    def __init__(self, folder):
        self.slurm = FakeSlurm(folder / "slurm")
        self.project = SweepProject(folder / "project", environment=self.slurm.environment)

    def use(self, python_path):
        self.project.environment["PYTHONPATH"] = str(python_path)

    def work_off(self, scenario=None):
        """Runs the queued jobs of one scenario, or all in their order, each on the code that its script names."""
        queue = self.slurm.folder / "queue"
        for row in (row for row in queue.read_text().splitlines() if "PENDING" in row):
            _, index, slurm_id, *_ = row.split("|")
            number = slurm_id.partition("_")[0]
            script = (self.slurm.folder / f"script-{number}").read_text()
            folder = Path(re.search(r"--chdir=(.*)", script)[1])
            if scenario and not (folder.name != "gate" and f'"name":"{scenario}","runner"' in self._batch(folder)):
                continue
            load = "import submitit; submitit.helpers.DelayedSubmission.load('task.pkl').result()"
            command = [*re.findall(r"(?m)^export PYTHONPATH=.*", script), f'exec {sys.executable} -c "{load}"']
            environment = self.project.environment | {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index}
            del environment["PYTHONPATH"]
            subprocess.run(["bash", "-c", "\n".join(command)], cwd=folder, env=environment, timeout=300)
            queue.write_text(queue.read_text().replace(row, row.replace("PENDING", "COMPLETED")))

    def _batch(self, folder):
        return (folder / "batch.json").read_text()

    def states(self):
        return {job["id"]: f"{job['label'].split()[0]} {job['state']}" for job in self.project.jobs("*")}


@pytest.mark.slow
def test_a_project_of_the_release_outlives_two_upgrades(tmp_path, release, next_version):
    cluster = Cluster(tmp_path)
    project, rollcall = cluster.project, cluster.project.rollcall
    project.configure(SLURM, scenarios=SCENARIOS, reward="rewards:score")
    project.write("configs/runners.yaml", {"runners": {"site": SLURM, "here": LOCAL}})
    project.write("rewards.py", "def score(completion, answer): return 0.5\n")
    project.write("model/model.safetensors", "weights")

    cluster.use(":".join(str(release / part) for part in ("tests/support/scripted", "deploy", "kernels")))
    rollcall("run", "--where", "name=failed", "--set", "runner=here", status=1)
    rollcall("submit")
    for scenario in ("finished", "misjudged", "failed"):
        cluster.work_off(scenario)
    ids = {state.split()[0]: job_id for job_id, state in cluster.states().items()}
    rollcall("cancel", ids["cancelled"])
    assert "identity" not in json.loads((project.runs / ids["finished"] / "spec.json").read_text())["provenance"]

    cluster.use(TODAY)
    stopped = ["failed failed", "failed failed", "cancelled cancelled"]
    waiting = ["pending pending", "promotion pending", "pregate pending", "pregate pending"]
    assert sorted(cluster.states().values()) == sorted(["finished succeeded", "misjudged outdated", *stopped, *waiting])
    rollcall("retry", ids["cancelled"])
    rollcall("cancel", ids["cancelled"])
    planned = [job["id"] for job in json.loads(rollcall("plan", "--json"))]
    assert "the built-in rewards misjudged" in rollcall("submit", status=1)

    cluster.use(next_version)
    assert [(job["id"], job["settings"]["made-up"]) for job in json.loads(rollcall("plan", "--json"))] == [
        (job_id, 7) for job_id in planned
    ]
    project.write("configs/runners.yaml", {"runners": {"site": SLURM | {"made-up": 8}, "here": LOCAL}})
    for job in project.jobs("*"):
        if job["state"] == "failed":  # the next try succeeds
            (project.runs / job["id"] / "go").touch()
    rollcall("retry", "sweep-1", "--wait")
    rollcall("retry", "sweep-2")
    rollcall("retry", ids["cancelled"])
    for code in (TODAY, next_version):
        cluster.use(code)
        project.write("configs/runners.yaml", {"runners": {"site": SLURM, "here": LOCAL}})
        assert "Nothing to queue" in rollcall("submit", "--keep-finished")
        assert "scripted runner has started" in rollcall("logs", ids["finished"])
        rollcall("verify", str(project.runs / ids["finished"]))
        rollcall("check", "--offline")
        rollcall("images", "list")
        assert "Outdated:" in rollcall("status", "*")
        assert "1 succeeded" in rollcall("run", "--where", "name=finished", "--keep-finished")
        assert "Outdated:" in rollcall("run", "--where", "name=misjudged", "--keep-finished", status=1)
        assert "INCONCLUSIVE" in rollcall("compare", ids["finished"], ids["misjudged"], status=None)
        assert "gpu" in rollcall("doctor", status=None)

    cluster.work_off()  # the release's pending jobs and their judge read the ledger as it is now
    assert [state for state in cluster.states().values() if "succeeded" not in state] == ["misjudged outdated"]
    starts = sorted(len(project.starts(job_id)) for job_id in cluster.states())
    assert (starts, len(project.starts(ids["failed"]))) == ([1] * 7 + [2] * 2, 2)
    report = json.loads(rollcall("report", "--json", "sweep-2"))
    assert [job["id"] for job in report["jobs"] if job["state"] != "succeeded"] == [ids["misjudged"]]
    assert "1 job to queue" in rollcall("submit", "--rerun-outdated")
