"""A project in a temporary folder, with `rollcall` run in this process."""

import json
import os
import subprocess
import textwrap
from typing import NamedTuple

import pytest

from rollcall.checks.submission import prepare_submission
from rollcall.cli.main import main
from rollcall.sweep.select import Selection

MASTER = "configs/test-master.yaml"
KEY = "tiny-bf16-h100-vllm"
ANY_IMAGE = "severities: { image-version: 'off' }"
ENTRY = """\
tiny-bf16-h100-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: org/tiny
  model-prefix: tiny
  runner: node
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: first
      data: { path: prompts.jsonl }
      steps: 24
      search-space:
      - { gpus: 2, tp: 2 }
"""
RUNNERS = """\
runners:
  node: { executor: slurm, launcher: none, gpus-per-node: 8 }
  boxed: { executor: slurm, launcher: enroot, gpus-per-node: 8 }
  arm: { executor: slurm, launcher: enroot, gpus-per-node: 4, arch: aarch64 }
  cpu: { executor: local, launcher: none }
"""
REVISION = "1" * 40
QWEN3_30B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151_936, "num_hidden_layers": 48, "hidden_size": 2048},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40_960},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def change_entry(*keys, link="https://example.org/pull/1"):
    return f"- config-keys: {json.dumps(keys)}\n  description: [why]\n  pr-link: {link}\n"


class Sandbox:
    def __init__(self, root, capsys):
        self.root = root
        self.capsys = capsys

    def at(self, root):
        return Sandbox(root, self.capsys)

    def write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())

    def read(self, path):
        return (self.root / path).read_text()

    def append(self, path, text):
        with (self.root / path).open("a") as file:
            file.write(text)

    def edit(self, old, new, path=MASTER):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new).encode())

    def use_images(self, host, *names, also=()):
        """One entry in a container for each image of the registry at `host`, which the policy allows."""
        self.write("configs/policy.yaml", f"registries: {json.dumps([host, *also])}\n{ANY_IMAGE}")
        entry = ENTRY.replace("runner: node", "runner: boxed")
        entries = [
            entry.replace(KEY, f"{KEY}-{number}").replace("vllm/vllm-openai:v0.26.0", f"{host}/{name}")
            for number, name in enumerate(names)
        ]
        self.write(MASTER, "".join(entries))

    def git(self, *arguments):
        return subprocess.run(["git", *arguments], cwd=self.root, check=True, capture_output=True, text=True).stdout

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-b", "main", "--template=")
        self.git("add", "--all")
        self.git("commit", "--no-verify", "-m", "change")

    def run(self, *arguments):
        try:
            status = main(["-C", str(self.root), *arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *self.capsys.readouterr())

    def plan(self, *arguments):
        outcome = self.run("plan", "--json", *arguments)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def check(self, *arguments, online=False):
        outcome = self.run("check", "--format", "json", *arguments, *([] if online else ["--offline"]))
        findings = json.loads(outcome.out)
        assert outcome.status == any(finding["severity"] == "blocking" for finding in findings)
        return findings

    def found(self, *arguments, **options):
        """Each finding as its rule, severity and line."""
        return [(f["rule"], f["severity"], f["line"]) for f in self.check(*arguments, **options)]

    def submission(self, offline=False, dry_run=False, **selection):
        return prepare_submission(self.root, Selection(**selection), offline=offline, dry_run=dry_run)


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    """One valid entry, whose model is in the Hugging Face cache. Nothing of the developer's own set-up is seen."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "HF_", "HUGGING", "PRE_COMMIT", "ROLLCALL_"))]:
        monkeypatch.delenv(name)
    identity = {
        f"GIT_{role}_{field}": value
        for role in ("AUTHOR", "COMMITTER")
        for field, value in {"NAME": "test", "EMAIL": "test@example.invalid"}.items()
    }
    isolation = {"GIT_CONFIG_GLOBAL": os.devnull, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    for name, value in (identity | isolation).items():
        monkeypatch.setenv(name, value)
    sandbox = Sandbox(tmp_path / "project", capsys)
    sandbox.write(MASTER, ENTRY)
    sandbox.write("configs/runners.yaml", RUNNERS)
    sandbox.write("prompts.jsonl", '{"prompt": "1 + 1?", "answer": "2"}\n')
    sandbox.write("perf-changelog.yaml", change_entry(KEY))
    sandbox.write(".gitignore", "/runs/\n")
    sandbox.write("../hf/hub/models--org--tiny/refs/main", REVISION)
    sandbox.write(f"../hf/hub/models--org--tiny/snapshots/{REVISION}/config.json", json.dumps(QWEN3_30B))
    return sandbox
