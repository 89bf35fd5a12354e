"""Runs the failing and the passing example of each rule in docs/rules.md."""

import re
import textwrap
from pathlib import Path

import pytest
from tests.support.project import ANY_IMAGE, KEY, MASTER, change_entry

from rollcall.checks.rules import RULES, load_rule

PAGE = (Path(__file__).parents[2] / "docs/rules.md").read_text()
ENTRY = re.search(r"```yaml\n# configs/demo-master.yaml\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLES = dict(re.findall(r"^## `([a-z-]+)`\n.*?```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


def apply(project, example, sign):
    where, *lines = [line[1:] for line in example.splitlines() if line[0] in (" ", sign)]
    text = "\n".join(lines) + "\n"
    key, body = ENTRY.split("\n", 1)
    if where == "# in the entry":
        project.write(MASTER, f"{key}\n  <<:\n{textwrap.indent(body, '  ')}{textwrap.indent(text, '  ')}")
    elif where == "# in the scenario":
        entry = re.sub(r" *search-space.*\n", "", ENTRY) if "search-space" in text else ENTRY
        project.write(MASTER, entry + textwrap.indent(text, " " * 6))
    else:
        project.write(MASTER, ENTRY)
        old = change_entry(KEY) if where == "# perf-changelog.yaml" else ""  # it may lose no entry
        project.write(where.removeprefix("# "), old + text)


def test_every_rule_is_on_the_page_with_its_severity():
    assert tuple(EXAMPLES) == RULES
    assert re.findall(r"^\| \[`(\S+)`\]\S+ \| (\w+)", PAGE, re.MULTILINE) == [(r, load_rule(r).SEVERITY) for r in RULES]


@pytest.mark.parametrize("rule", [pytest.param(r, marks=[pytest.mark.slow] * (r == "image-pullable")) for r in RULES])
def test_example_fails_and_then_passes(project, request, rule):
    example = EXAMPLES[rule]
    if rule in ("changelog", "line-count"):
        project.commit()
    project.write("rewards.py", "def brief(completion, answer): ...")
    if rule == "script":
        project.write("benchmarks/single_node/fixed_seq_len/another.sh", "")
    if rule == "overlay":
        project.write("grpo.py", "from trl.rewards import accuracy_reward")
        project.edit("launcher: none, gpus", "launcher: enroot, gpus", "configs/runners.yaml")
    if rule == "hub":
        request.getfixturevalue("hub")
    if rule == "image-pullable":
        registry = request.getfixturevalue("registry")
        registry.push("team/trainer:v1")
        project.write("configs/policy.yaml", f"registries: ['{registry.host}']\n{ANY_IMAGE}")
        example = example.replace("registry.example.org", registry.host)

    def findings(sign):
        apply(project, example, sign)
        if rule == "hub":
            return [(finding.rule, finding.severity) for finding in project.submission().findings]
        only = ["--select", rule] if rule in ("line-count", "overlay") else []
        found = project.found(*only, online=rule == "image-pullable")
        return [(name, severity) for name, severity, _ in found if name == rule or sign == "+"]

    assert set(findings("-")) >= {(rule, load_rule(rule).SEVERITY)}
    assert findings("+") == []
