import io
import json
import os

import pytest
from tests.support.fake_slurm import FakeSlurm
from tests.support.hub import hub, serve  # noqa: F401
from tests.support.project import project  # noqa: F401
from tests.support.registry import registry  # noqa: F401
from tests.support.sweeps import snapshot_only_the_scripted_runner

from rollcall.api import submitting
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.spec import JobResult
from rollcall.sweep import code


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Site:
    """A project on a stand-in Slurm that starts nothing. The runner's preflight is left out."""

    def __init__(self, sandbox, slurm, monkeypatch):
        self.project, self.slurm, self._monkeypatch = sandbox, slurm, monkeypatch

    @property
    def ledger(self):
        return Ledger(Store.of_project(self.project.root))

    def rollcall(self, *arguments, status=0, typed=None):
        self._monkeypatch.setattr("sys.stdin", io.StringIO() if typed is None else Terminal(typed))
        outcome = self.project.run(*arguments)
        assert outcome.status == status, outcome
        return outcome.out + outcome.err

    def queued(self):
        return sum("@rollcall-" in row and "PENDING" in row for row in self.slurm.queue())

    def specs(self):
        ledger = self.ledger
        return [claim.folder.read().specs[index] for claim, index in map(ledger.claims.get, ledger.select([]))]

    def finish(self, result=JobResult("succeeded")):  # noqa: B008
        """Ends the last sweep's jobs as their runner would have."""
        for spec in self.specs():
            folder = self.ledger.store.run(spec.id)
            folder.logs.mkdir(parents=True, exist_ok=True)
            spec.write(folder.spec)
            result.write(folder.result)
        queue = self.slurm.folder / "queue"
        queue.write_text(queue.read_text().replace("PENDING", "COMPLETED"))

    def train(self, result=JobResult("succeeded"), steps=(3,), flags=()):  # noqa: B008
        """Submits, ends the jobs with checkpoints at `steps`, and returns their ids."""
        self.rollcall("submit", *flags)
        self.finish(result)
        for spec in self.specs():
            for name in (*(f"step-{step:06}" for step in steps), *["hf"] * result.succeeded):
                (folder := self.ledger.store.run(spec.id).checkpoints / name).mkdir(parents=True)
                (folder / "progress.json").write_text('{"version": 3}')
        return [spec.id for spec in self.specs()]

    def states(self, *targets):
        return [job["state"] for job in json.loads(self.project.run("status", "--json", *targets).out)]


@pytest.fixture
def site(project, tmp_path, monkeypatch):  # noqa: F811
    slurm = FakeSlurm(tmp_path / "slurm")
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)
    for name, value in slurm.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(submitting, "refusals", lambda *_: [])
    snapshot_only_the_scripted_runner(monkeypatch)
    project.edit("org/tiny", "./model")
    project.write("model/model.safetensors", bytes(2**22))
    project.write("model/config.json", json.dumps(TINY))
    project.edit("steps: 24", "steps: 24\n      reward: rewards:score")
    project.write("rewards.py", "import json\ndef score(text, answer): return json.load(open('key.json'))[answer]\n")
    project.write("key.json", '{"2": 1}')
    return Site(project, slurm, monkeypatch)


@pytest.fixture
def upgrade(site, monkeypatch):
    files = code.kit_files() | {"rollcall_runner/new.py": site.project.root / "prompts.jsonl"}
    return lambda: monkeypatch.setattr(code, "kit_files", lambda: files)


TINY = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
