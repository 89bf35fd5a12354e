"""mypy knows every key and value of the schemas, and the schemas bound every number and list."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.project import MASTER

from rollcall.config.runner import Runner
from rollcall.config.schema import source

REPO = Path(__file__).parents[2]
HEADER = """\
from rollcall.config.problem import Place, Problem
from rollcall.config.project import Project
from rollcall.evidence.verdict import Condition
from rollcall.cluster.state.failures import FailureKind
from rollcall.spec import JobResult, JobSpec, State
from rollcall.spec.settings import GateSettings
from rollcall.sweep.expand import Point
spec: JobSpec; point: Point; project: Project; gate: GateSettings; place: Place; state: State; failure: FailureKind
"""
# Each row is a line that is right, a part of it, and a mistake to put in that part's place.
PLANTED = [
    ("spec.rl.max_response_len", "_len", "_length"),
    ("spec.rl.rollout.gpu_memory_utilization", "zation", "sation"),
    ("spec.rl.algorithm == 'gspo'", "gspo", "gpso"),
    ("spec.rl.steps + 1", "1", "'1'"),
    ("spec.replay.router == 'cache_aware'", "e_a", "e-a"),
    ("spec.serving.spec_decoding == 'mtp'", "mtp", "mpt"),
    ("spec.setting('eval.reward')", "reward", "rewards"),
    ("point.place_of('rollout-tp')", "-", "_"),
    ("point.entry.place_of('model-prefix')", "prefix", "prefx"),
    ("gate.kind == 'metrics'", "metrics", "metric"),
    ("project.runners['a'].executor == 'slurm'", "slurm", "Slurm"),
    ("project.runners['a'].gpus_per_node", "gpus", "gpu"),
    ("project.policy.severities['fit'] == 'off'", "off", "of"),
    ("state == 'cancelled'", "lled", "led"),
    ("failure == 'gpu-memory'", "memory", "oom"),
    ("JobResult('succeeded')", "succeeded", "success"),
    ("Problem(place, '', '', severity='warning')", "warning", "warn"),
    ("Condition('', 'pass', '')", "pass", "passed"),
]


@pytest.mark.slow
def test_mypy_fails_on_each_planted_mistake_and_on_nothing_else(tmp_path):
    lines = HEADER.splitlines() + [right for right, _, _ in PLANTED]
    mistakes = [right.replace(part, wrong) for right, part, wrong in PLANTED]
    lines += mistakes
    (planted := tmp_path / "planted.py").write_text("\n".join(lines))
    out = subprocess.run([sys.executable, "-m", "mypy", planted], cwd=REPO, capture_output=True, text=True).stdout
    failed = {int(number) for number in re.findall(r"planted\.py:(\d+): error", out)}
    assert [lines[number - 1] for number in sorted(failed)] == mistakes, out


def unbounded(schema, name):
    types = schema.get("type", ())
    types = {types} if isinstance(types, str) else set(types)
    if (types & {"integer", "number"} and "maximum" not in schema) or ("array" in types and "maxItems" not in schema):
        yield name
    for key, inner in (schema.get("properties", {}) | schema.get("definitions", {})).items():
        yield from unbounded(inner, key)
    if "items" in schema:
        yield from unbounded(schema["items"], name)


def test_every_number_and_list_has_an_upper_limit():
    files = ("rl-settings", "settings", "runner", "policy", "master")
    # The jobs of these are counted.
    rows = {"search-space", "rl", "sft", "replay", "fixed-seq-len", "agentic-coding", "seq-len-configs"}
    assert {name for file in files for name in unbounded(source(file), file)} == rows


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("steps: 1000000001", "must be at most 1000000000"),
        ("time-limit: 10000000", "must be at most 9999999"),
        (f"stop-token-ids: {[0] * 10_001}", "has 10,001 items, but may have at most 10,000"),
    ],
    ids=["number", "own message", "list"],
)
def test_a_value_past_its_limit_is_refused(project, setting, said):
    project.write(MASTER, project.read(MASTER).replace("tp: 2", f"tp: 2, {setting}", 1))
    assert [finding["message"] for finding in project.check() if said in finding["message"]]


def test_a_stored_runner_loads_with_unknown_keys_and_without_new_ones():
    given = {"executor": "slurm", "launcher": "none", "mounts": ["/a"], "monitoring": {"tensorboard": True}}
    runner = Runner("site", given)
    stored = runner.stored() | {"of_a_later_release": 1}
    assert stored.pop("time_limit_minutes") == 240 and stored["qos"] is None
    assert Runner("site", stored) == runner != Runner("site", given | {"qos": "high"})
