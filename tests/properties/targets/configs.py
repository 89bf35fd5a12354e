"""The files that people write: master files through to checked jobs, and runners, policy, changelog and image lock."""

from __future__ import annotations

import copy
import io
import json
from pathlib import Path
from random import Random
from typing import Any

import yaml
from tests.properties.mutations import ODD_TEXTS, containers, mutate_bytes, mutate_lines, mutate_tree
from tests.properties.target import REPOSITORY, Target, rollcall, write
from tests.support.project import ENTRY, KEY, MASTER, QWEN3_30B, REVISION, change_entry

from rollcall.checks.causes import by_cause
from rollcall.checks.context import Context
from rollcall.checks.engine import run_rules
from rollcall.checks.finding import Finding
from rollcall.checks.history import Base
from rollcall.checks.rules import RULES
from rollcall.cli.findings import print_findings
from rollcall.cli.formats import FORMATS
from rollcall.config.changelog_edit import with_both_sides, with_entry
from rollcall.config.document import Document
from rollcall.config.paths import CHANGELOG, IMAGE_LOCK
from rollcall.config.project import load_project
from rollcall.config.reader import read_document
from rollcall.config.scalars import plain_value
from rollcall.config.schema import settings_group, source
from rollcall.spec import UserError

RUNNERS, POLICY = "configs/runners.yaml", "configs/policy.yaml"
_UNREADABLE = ": cannot be read ("  # of a file that a setting names
_WORDS = [
    word.encode()
    for word in (
        *"[]{},'\"#|>?\n",
        ": ",
        "- ",
        "  ",
        "&a ",
        "*a",
        "<<: ",
        "!!str ",
        "!x ",
        "---\n",
        "\\ud83d\\ude00",
        ",000",
    )
]
_TEXTS = (
    *(
        "prompts.jsonl",
        "org/tiny",
        "./model",
        "mine:score",
        "mine:TOOLS",
        "mine.py",
        "math",
        "first",
        "race",
        "next",
        "1h",
    ),
    *(
        "0123456789ab@2",
        "eval/reward_mean",
        "rollout/reward_mean",
        "--max-model-len=8",
        "A=1",
        "*.jsonl",
        "a/b:c",
        "node",
    ),
)
_STAGES = """\
tiny-bf16-h100-vllm:
  <<: &common { image: "vllm/vllm-openai:v0.26.0", model: org/tiny, model-prefix: tiny, runner: node }
  precision: bf16
  framework: vllm
  multinode: false
  scenarios:
    rl:
    - name: race
      data: &mix { mix: [{ path: prompts.jsonl, weight: 3 }, { path: org/data, reward: "mine:score" }] }
      eval: { sets: { hard: { data: { path: prompts.jsonl }, samples-per-prompt: 4, pass-at: [1, 4] } } }
      rewards: { math: 1, "mine:score": 0.1 }
      steps: 8
      halving: { metric: rollout/reward_mean, at: [2, 4], keep: 0.5 }
      search-space: [{ gpus: 8, tp: 2, lr: [1e-6, 2e-6] }]
    - { name: next, from: race, data: *mix, steps: 4, search-space: [{ gpus: 8, ep: 8 }] }
"""
_SERVING = """\
tiny-bf16-h100-vllm:
  image: vllm/vllm-openai:v0.26.0
  model: org/tiny
  model-prefix: tiny
  runner: node
  precision: bf16
  framework: dynamo-vllm
  multinode: true
  disagg: true
  scenarios:
    fixed-seq-len:
    - isl: 1024
      osl: 128
      search-space:
      - { prefill: { num-worker: 1, tp: 2, ep: 1 }, decode: { num-worker: 2, tp: 4, ep: 4 }, conc-list: [4, 8] }
    agentic-coding:
    - search-space:
      - { prefill: { num-worker: 1, tp: 2 }, decode: { num-worker: 1, tp: 2 }, conc-start: 1, conc-end: 4 }
"""
_FILES = {
    MASTER: ENTRY,
    RUNNERS: """\
runners:
  node: { executor: slurm, launcher: enroot, gpus-per-node: 8, gpu-memory-gib: 80, env: [A], sbatch: { qos: high } }
  cpu: { executor: local, launcher: none }
labels: { fast: [n1], "cluster:a": [n1] }
hardware: { "cluster:a": { gpus-per-node: 8 } }
""",
    POLICY: "model-prefixes: [tiny]\nregistries: [a.example]\nwatched-files: ['*.py']\nseverities: { after: 'off' }\n",
    CHANGELOG: change_entry(KEY) + "\n" + change_entry("tiny-*", link="TBD") + "  scenario-type: [rl]\n",
    IMAGE_LOCK: json.dumps(
        {
            "version": 1,
            "images": {
                "docker.io/vllm/vllm-openai:v0.26.0": {"digest": "sha256:" + "0" * 64, "architectures": ["x86_64"]}
            },
        }
    ),
    "prompts.jsonl": '{"prompt": "1 + 1?", "answer": "2"}\n',
    "mine.py": "def score(completion, answer): return 1\nTOOLS = [score]\n",
    "model/config.json": json.dumps(QWEN3_30B),  # it does not fit, and `org/tiny` does
}
_CONFLICT = f"{change_entry(KEY)}<<<<<<< ours\n{change_entry('a')}=======\n{change_entry('b')}>>>>>>> theirs\n"


class _Configs(Target):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.root = folder / "project"
        for name, text in _FILES.items():
            write(self.root / name, text)
            write(folder / "base" / name, change_entry(KEY) if name == CHANGELOG else text)
        cached = folder / ".cache/huggingface/hub/models--org--tiny"
        write(cached / "refs/main", REVISION)
        write(cached / "snapshots" / REVISION / "config.json", json.dumps(QWEN3_30B | {"num_hidden_layers": 4}))
        self._base = Base(load_project(folder / "base"), "HEAD")
        schemas = [source(path.name.partition(".")[0]) for path in sorted(REPOSITORY.glob("deploy/**/*.schema.json"))]
        self._groups = [
            each["properties"] for each in containers(schemas) if isinstance(each, dict) and "properties" in each
        ]

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        value, choice = read_document(name, content).value, random.random()
        mappings = [each for each in containers(value) if isinstance(each, dict)]
        if choice < 0.25 or not mappings:
            return mutate_bytes(content, random, _WORDS) if choice < 0.2 else mutate_lines(content, random)
        if choice < 0.7:
            self._add_setting(random.choice(mappings[len(mappings) // 3 :]), random)
        else:
            value = mutate_tree(value, random, lambda key: self._plausible(key, random))
        if name == IMAGE_LOCK:
            return json.dumps(value).encode()
        return yaml.safe_dump(value, sort_keys=False, default_flow_style=random.choice((None, False))).encode()

    def _add_setting(self, mapping: dict[str, Any], random: Random) -> None:
        """Takes a key from a part of the schemas that has the mapping's own keys, so that the file stays valid."""
        groups = sorted(self._groups, key=lambda group: (-len(group.keys() & mapping.keys()), random.random()))
        group = settings_group("rl")["properties"] if "gpus" in mapping and random.random() < 0.7 else groups[0]
        key = random.choice([*group])
        values = [_value_of(group[key], random) for _ in range(2)]
        mapping[key] = values if random.random() < 0.15 else values[0]

    def _plausible(self, key: object, random: Random) -> Any:
        return _value_of(random.choice([group[key] for group in self._groups if key in group] or [{}]), random)

    def check(self, name: str, content: bytes) -> None:
        write(self.root / name, content)
        try:
            _compare_with_pyyaml(read_document(name, content))
            self._judge(name)
        finally:
            write(self.root / name, _FILES[name])

    def _judge(self, name: str) -> None:
        context = Context(load_project(self.root), self._base)
        try:
            findings = by_cause(context.project, run_rules(context, RULES))
        except UserError as error:
            assert name in str(error) or _UNREADABLE in str(error), "the message names no file"
            return
        check_findings(context, findings)
        plan = rollcall(self.root, "plan", "--json")
        if plan.status:
            is_blocked = any(each.severity == "blocking" for each in findings)
            assert is_blocked or _UNREADABLE in plan.err, f"`check` passes what `plan` refuses: {plan}"
            return
        assert len(json.loads(plan.out, parse_constant=_no_json)) <= len(context.points)
        assert rollcall(self.root, "plan").status == 0


class Master(_Configs):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        masters = [
            read_document("", path.read_bytes()).value for path in sorted(REPOSITORY.glob("configs/*-master.yaml"))
        ]
        entries = [entry | {"model": "org/tiny", "runner": "node"} for each in masters for entry in each.values()]
        own = [ENTRY, ENTRY.replace("org/tiny", "./model"), _STAGES, _SERVING]
        shipped = [yaml.safe_dump({KEY: entry}, sort_keys=False) for entry in entries]
        self.seeds = [(MASTER, text.encode()) for text in (*own * 3, *shipped)]


class ProjectFiles(_Configs):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.seeds = [(name, _FILES[name].encode()) for name in (RUNNERS, POLICY, CHANGELOG, IMAGE_LOCK)]
        self.seeds += [(RUNNERS, (REPOSITORY / RUNNERS).read_bytes().replace(b"h100:", b"node:"))]
        self.seeds += [(CHANGELOG, _CONFLICT.encode())]

    def check(self, name: str, content: bytes) -> None:
        super().check(name, content)
        if name != CHANGELOG:
            return
        try:
            merged, _ = with_both_sides(name, content)
            longer = with_entry(name, merged, ["a*"], ["why: é"], "TBD", "0f")
        except UserError as error:
            assert name in str(error), "the message does not name the file"
            return
        added = {"config-keys": ["a*"], "description": ["why: é"], "pr-link": "TBD"}
        assert read_document(name, longer).value == [*(read_document(name, merged).value or ()), added]


def check_findings(context: Context, findings: list[Finding]) -> None:
    """Each finding has a line of its file, a cause and a fix, and can be printed in each format."""
    for finding in findings:
        assert finding.message and finding.fix, finding
        assert 1 <= finding.place.line <= len(context.lines(finding.place.file)), finding
    print_findings(findings, io.StringIO())
    for render in FORMATS.values():
        render(findings)


def _no_json(constant: str) -> None:
    raise AssertionError(f"`{constant}` is no JSON")


def _value_of(schema: dict[str, Any], random: Random) -> Any:
    """Makes a value that the schema mostly accepts, and often one at its bounds."""
    if "enum" in schema:
        return random.choice(schema["enum"])
    kinds = schema.get("type", ["string", "integer"])
    match random.choice(kinds) if isinstance(kinds, list) else kinds:
        case "integer" | "number" as kind:
            bounds = [schema[key] for key in ("minimum", "maximum") if key in schema]
            return random.choice([0, 1, 2, 3, 8, *bounds * 2, *([0.5, 1e-320, 1e308] if kind == "number" else [2**63])])
        case "boolean":
            return random.random() < 0.5
        case "array":
            return [_value_of(schema.get("items", {}), random) for _ in range(random.choice((0, 1, 1, 2, 3)))]
        case "object":
            inner = schema.get("additionalProperties")
            known = schema.get("properties") or dict.fromkeys(("a", "A", "math"), inner if type(inner) is dict else {})
            keys = [key for key in known if key in schema.get("required", ()) or random.random() < 0.3]
            return {key: _value_of(known[key], random) for key in keys}
    return copy.deepcopy(random.choice(random.choice((_TEXTS, _TEXTS, ODD_TEXTS))))


def _compare_with_pyyaml(document: Document) -> None:
    """PyYAML builds the tree and does the merges. Only the types of plain scalars are ours, since it has YAML 1.1's."""

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else plain_value(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [*map(value, node.value)]
        yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {key.value: value(item) for key, item in node.value}

    assert document.readable or document.problems
    if document.problems or "!" in document.text:
        return
    try:
        bodies = [value(node) for node in yaml.compose_all(document.text, yaml.CSafeLoader)]
    except yaml.YAMLError:  # it refuses a pair of surrogates, and an anchor's name that is used again
        return
    assert document.value == next((body for body in bodies if body is not None), None)
