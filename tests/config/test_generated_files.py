"""What is made from the schemas is current, and the shipped configs and the manual's examples are valid."""

import ast
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from tests.support.project import ENTRY, MASTER

from rollcall.config.python_types import module_text
from rollcall.config.schema import FILE_KINDS, file_schema

REPO = Path(__file__).parents[2]


def test_the_reference_is_current(project):
    fix = "run: make generate"
    assert project.run("schema", "--markdown").out == (REPO / "docs/config-reference.md").read_text(), fix


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_the_editors_schemas_are_current_and_standard(project, kind):
    written = json.loads((REPO / f"configs/schemas/{kind}.json").read_text())
    assert written == json.loads(project.run("schema", kind).out), "run: make generate"
    jsonschema.Draft7Validator.check_schema(written)


def test_the_typed_settings_are_current():
    written = (REPO / "deploy/rollcall/spec/settings.py").read_text()
    assert ast.dump(ast.parse(written)) == ast.dump(ast.parse(module_text())), "run: make generate"


def test_each_shipped_file_names_its_schema():
    for path in [*REPO.glob("configs/*.yaml"), REPO / "perf-changelog.yaml"]:
        named = re.match(r"# yaml-language-server: \$schema=(\S+)", path.read_text())
        assert (path.parent / named[1]).is_file()


def test_another_validator_reads_the_master_schema_alike(project):
    validator = jsonschema.Draft7Validator(file_schema("master"))
    assert validator.is_valid(yaml.safe_load(project.read(MASTER)))
    assert not validator.is_valid(yaml.safe_load(project.read(MASTER).replace("tp: 2", "tp: [2, many]")))


@pytest.mark.parametrize(
    ("old", "new", "in_yaml_12", "is_valid"),
    [
        ("multinode: false", "multinode: no", "no", True),
        ("multinode: false", "multinode: maybe", "maybe", False),
        ("steps: 24", "steps: 1_000", "1_000", True),
        ("steps: 24", "steps: '8'", "8", True),
        ("steps: 24", "steps: 0x10", 16, True),
        ("steps: 24", "steps: 0o17", 15, True),
        ("steps: 24", "steps: '2.5'", "2.5", False),
        ("steps: 24", "steps: -1", -1, False),
        ("steps: 24", "lr: '1e-6'", "1e-6", True),
        ("steps: 24", "time-limit: 1_000", "1_000", True),
        ("steps: 24", "chat-template: true", True, True),
        ("steps: 24", "reward: 7", 7, False),
        ("name: first", "name: 2024", 2024, True),
        ("name: first", "name: my first", "my first", False),
    ],
)
def test_an_editor_and_check_agree(project, old, new, in_yaml_12, is_valid):
    as_the_editor_reads = yaml.safe_load(ENTRY.replace(old, f"{new.partition(':')[0]}: {json.dumps(in_yaml_12)}"))
    project.edit(old, new)
    editor = jsonschema.Draft7Validator(json.loads((REPO / "configs/schemas/master.json").read_text()))
    assert (editor.is_valid(as_the_editor_reads), not project.check("--select", "schema")) == (is_valid, is_valid)


def test_the_shipped_configs_pass(project):
    expected = {(rule, "warning") for rule in ("image-pullable", "changelog", "fit")}  # not locked; shallow; no config
    assert [f for f in project.at(REPO).check() if (f["rule"], f["severity"]) not in expected] == []


def test_the_manuals_entry_plans(project):
    page = (REPO / "docs/config.md").read_text()
    project.write(MASTER, re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    project.append("configs/runners.yaml", "  h100: { executor: slurm, launcher: none, gpus-per-node: 8 }\n")
    assert project.found() == [("fit", "warning", 3)]  # its model is not in the cache
    assert [(job["gpus"], job["settings"]["logp"]) for job in project.plan()] == [
        (2, "native"),
        (2, "fused"),
        (8, "native"),
        (8, "fused"),
    ]
