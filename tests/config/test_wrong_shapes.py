"""Whatever stands in the place of any value of any file, the answer is a finding and never a traceback."""

import copy
import json

import pytest
import yaml
from tests.support.project import ENTRY, MASTER

WORKER = {"num-worker": 1, "tp": 2, "hardware": "h100"}
RL = yaml.safe_load(ENTRY)["tiny-bf16-h100-vllm"]
RL["scenarios"]["rl"][0] |= {
    "after": "other",
    "gate": {"kind": "kernel", "baseline": {"tp": 2}, "candidate": {"tp": 1}},
    "rollout": {"extra-args": ["--x"]},
    "time-limit": "1h",
}
SERVING = {key: value for key, value in RL.items() if key != "scenarios"} | {
    "multinode": True,
    "scenarios": {
        "fixed-seq-len": [
            {"isl": 1, "osl": 1, "search-space": [{"prefill": WORKER, "decode": dict(WORKER), "conc-list": [1]}]}
        ],
        "agentic-coding": [{"search-space": [{"tp": 1, "conc-start": 1, "conc-end": 2, "kv-offloading": "none"}]}],
    },
}
FILES = {
    "rl": (MASTER, {"tiny-bf16-h100-vllm": RL}),
    "serving": (MASTER, {"tiny-bf16-h100-vllm": SERVING}),
    "runners": (
        "configs/runners.yaml",
        {
            "runners": {"node": {"executor": "slurm", "launcher": "none", "env": ["A"], "sbatch": {"a": 1}}},
            "labels": {"node": ["n1"]},
            "hardware": {"node": {"gpus-per-node": 8}},
        },
    ),
    "policy": ("configs/policy.yaml", {"registries": ["a"], "watched-files": ["*"], "severities": {"after": "off"}}),
    "changelog": (
        "perf-changelog.yaml",
        [{"config-keys": ["*"], "description": ["a"], "pr-link": "TBD", "scenario-type": ["rl"]}],
    ),
}
WRONG = (None, 7, "x", [], [1, None], {}, {"7": {}}, [{}])


def damaged(value):
    yield from WRONG
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for item in (*damaged(value[key]), ...):
            changed = copy.copy(value)
            if item is ...:
                del changed[key]
            else:
                changed[key] = item
            yield changed


@pytest.mark.slow
@pytest.mark.parametrize(("path", "value"), FILES.values(), ids=FILES)
def test_no_traceback(project, path, value):
    if path == "perf-changelog.yaml":
        project.commit()
    for content in damaged(value):
        project.write(path, json.dumps(content, indent=1))
        findings = project.check()
        assert all(finding["message"] and finding["fix"] for finding in findings), content
        unreadable = any(finding["rule"] == "schema" for finding in findings)
        assert project.submission(offline=True, dry_run=True).blocked or not unreadable, content
