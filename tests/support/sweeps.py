"""A small project in a folder, and the real `rollcall` command run on it."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.guest import in_guest

SCRIPTED_RUNNER = Path(__file__).parent / "scripted"
# A second checkout that is tested through PYTHONPATH must not start the commands of the one that is installed.
OWN_CODE = [
    path
    for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if Path(path).parent == Path(__file__).resolve().parents[2]
]
LOCAL = {"executor": "local", "launcher": "none"}
SLURM = {"executor": "slurm", "launcher": "none", "gpus-per-node": 2, "time-limit-minutes": 30}
PATIENCE_S = 400 if in_guest() else 200


def wait_for(condition, what, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1 if in_guest() else 0.2)
    return found


def snapshot_only_the_scripted_runner(monkeypatch):
    """For commands that run in this process. Copying Rollcall's own code too would be most of a submit's time."""
    monkeypatch.setattr(
        "rollcall.cluster.state.kit.packages", lambda: {"rollcall_runner": SCRIPTED_RUNNER / "rollcall_runner"}
    )


def gated(passing):
    """Scenarios for the scripted runner, whose reward is 0.5. The promotion comes first, as it may in a file."""
    enough = {"metric": "rollout/reward_mean", "is": "at-least", "limit": 0.4 if passing else 0.6}
    gate = {"kind": "metrics", "baseline": {"lr": 1e-6}, "candidate": {"lr": 2e-6}, "require": [enough]}
    pregate = {"search-space": [{"lr": [1e-6, 2e-6]}], "gate": gate | {"min-steps": 3, "warm-up": 0}}
    return [{"name": "promotion", "after": "pregate"}, {"name": "pregate", **pregate}]


def is_running(pid, proc=Path("/proc")):
    try:
        return (proc / str(pid) / "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class SweepProject:
    """`prefix` goes before every command, to enter a sandbox. With `scripted`, the scripted runner does the jobs."""

    def __init__(self, root, prefix=(), environment=None, scripted=True):
        self.root, self.runs, self._prefix = root, root / "runs", list(prefix)
        (root / "configs").mkdir(parents=True)
        (root / "model").mkdir()
        (root / "data.jsonl").write_text('{"prompt": "1 + 1", "answer": "2"}\n')
        (root.parent / "tmp").mkdir(exist_ok=True)
        hidden = ("ROLLCALL_", "CUDA_VISIBLE_DEVICES", "SLURM", "HF_", "PYTHONPATH")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        self.environment |= {
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(root.parent / "hf"),
            "TMPDIR": str(root.parent / "tmp"),
        }
        paths = [str(SCRIPTED_RUNNER)] * scripted + OWN_CODE
        self.environment |= {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
        self.environment |= environment or {}

    def used_by(self, user):
        """The same project, with its commands run as that user."""
        other = copy.copy(self)
        other._prefix, other.environment = [*self._prefix, *user.prefix], self.environment | user.environment
        return other

    def configure(self, runner=LOCAL, jobs=1, script=(), scenarios=None, **settings):
        image, model = settings.pop("image", "vllm/vllm-openai:v0.26.0"), settings.pop("model", "./model")
        multinode = settings.pop("multinode", False)
        scenario = {"data": {"path": "data.jsonl"}, "steps": 3, "rollout": {"extra-args": list(script)}}
        scenario |= {"search-space": [{"seed": list(range(jobs))}]}
        scenario |= {name.replace("_", "-"): value for name, value in settings.items()}
        entry = {"image": image, "model": model, "model-prefix": "tiny", "runner": "site", "precision": "bf16"}
        entry |= {"framework": "vllm", "multinode": multinode}
        entry |= {"scenarios": {"rl": [scenario | changes for changes in scenarios or [{}]]}}
        self.write("configs/test-master.yaml", {"tiny-bf16-site-vllm": entry})
        self.write("configs/runners.yaml", {"runners": {"site": runner}})
        change = {"config-keys": ["tiny-*"], "description": ["Add it"], "pr-link": "https://example.com/pull/1"}
        self.write("perf-changelog.yaml", [change])
        return self

    def write(self, name, value):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(value if isinstance(value, str) else json.dumps(value, indent=2))

    def start(self, *arguments, **options):
        command = [*self._prefix, sys.executable, "-m", "rollcall", "-C", str(self.root), *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=self.environment, text=True, **pipes | options)

    def rollcall(self, *arguments, status=0, patience_s=PATIENCE_S):
        """Its output, with stderr. `status=None` accepts any exit status."""
        process = self.start(*arguments)
        try:
            output = process.communicate(timeout=patience_s)[0]
        finally:
            process.kill()
        assert "Traceback" not in output, output
        assert status in (None, process.returncode), f"exit status {process.returncode}:\n{output}"
        return output

    def jobs(self, *targets):
        return json.loads(self.rollcall("status", "--json", *targets, status=None))

    def states(self, *targets):
        return [job["state"] for job in self.jobs(*targets)]

    def finish(self):
        """Lets held jobs go, and gives the jobs once all have ended."""
        (self.runs / "go").touch()
        return self.jobs("--watch")

    def starts(self, job_id="*"):
        texts = [path.read_text() for path in sorted(self.runs.glob(f"{job_id}/starts.jsonl"))]
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def steps(self, job_id="*"):
        texts = [path.read_text() for path in self.runs.glob(f"{job_id}/metrics.jsonl")]
        return [json.loads(line)["step"] for text in texts for line in text.split("\n")[:-1]]

    def await_steps(self, count):
        """For jobs that then hold, so any result means that one has gone wrong."""

        def reached():
            assert not [path.read_text() for path in self.runs.glob("*/result.json")]
            return len(self.steps()) == count

        wait_for(reached, f"{count} steps")

    def job_id(self, slurm_name, index):
        """From the batch's own file, not from the ledger that is on trial."""
        batch = self.runs / ".state/batches" / slurm_name.rpartition("-")[2] / "batch.json"
        return json.loads(batch.read_text())["specs"][int(index) if index.isdigit() else 0]["id"]

    def result(self, job_id):
        return json.loads((self.runs / job_id / "result.json").read_text())

    def clean_up(self):
        if (self.runs / ".state" / "ledger").exists():
            self.rollcall("cancel", "*", status=None)
