"""Configs, scripts and image references that once ended in a traceback, a hang or a misreading."""

import json

import pytest
from tests.properties.targets.configs import POLICY, RUNNERS
from tests.properties.targets.shell import BENCHMARK
from tests.support.project import ENTRY, MASTER, change_entry, project  # noqa: F401

from rollcall.config.changelog_edit import with_both_sides
from rollcall.config.paths import CHANGELOG, IMAGE_LOCK
from rollcall.config.reader import read_document
from rollcall.registry.lock import read_lock
from rollcall.registry.reference import InvalidImageError, parse_image
from rollcall.spec import UserError
from rollcall.spec.latex import swallowed_latex

NODE = "runners:\n  node: { executor: slurm, launcher: none, gpus-per-node: 8 }\n"
SERVER = "vllm serve model --enable-expert-parallel\n"


def with_setting(line):
    return ENTRY.replace("steps: 24", line)


@pytest.mark.parametrize(
    ("path", "text", "line", "words"),
    [
        (MASTER, "{", 1, "invalid YAML"),
        (MASTER, with_setting("model-config: { rope_scaling: { factor: 4 } }"), 15, "lacks the key `rope_type`"),
        (MASTER, with_setting("environment: { max-turn-len: 4 }"), 15, "`environment` lacks the key `class`"),
        (RUNNERS, NODE + "  '': { executor: slurm, launcher: none, partition: [] }\n", 3, "this key is empty"),
        (RUNNERS, NODE + "  007: { executor: slurm, launcher: none, arch: z }\n", 3, "`arch` cannot be `z`"),
        (RUNNERS, NODE + "  +0: { executor: slurm, launcher: none, arch: z }\n", 3, "`arch` cannot be `z`"),
        (POLICY, 'watched-files: ["a\\0b"]\n', 1, "U+0000"),
    ],
    ids=range(7),
)
def test_the_fault_is_named_at_its_line(project, path, text, line, words):  # noqa: F811
    project.write(path, text)
    assert [(each["file"], each["line"]) for each in project.check() if words in each["message"]] == [(path, line)]


def test_a_row_may_give_the_key_that_its_scenario_lacks(project):  # noqa: F811
    project.write(MASTER, with_setting("model-config: { rope_scaling: { factor: 4 } }"))
    project.edit("tp: 2", "tp: 2, model-config: { rope_scaling: { rope_type: [yarn, linear] } }")
    assert project.found() == [] and len(project.plan()) == 2


def test_a_gpu_with_next_to_no_memory_fits_nothing(project):  # noqa: F811
    project.write(RUNNERS, NODE.replace(" }", ", gpu-memory-gib: 1.0e-320 }"))
    assert project.found() == [("fit", "blocking", 15)]


@pytest.mark.parametrize("content", ["[" * 5000, '{"version": 1, "images": {"a": {"digest": 1, "architectures": []}}}'])
def test_a_damaged_lock_is_named(tmp_path, content):
    (tmp_path / IMAGE_LOCK).parent.mkdir()
    (tmp_path / IMAGE_LOCK).write_text(content)
    with pytest.raises(UserError, match=r"lock\.json:1: not a lock file"):
        read_lock(tmp_path)


def test_a_host_without_a_dot_is_no_account_on_docker_hub():
    own, hubs = parse_image("registry#team/trainer:1"), parse_image("registry/team/trainer:1")
    assert (str(own), str(hubs)) == ("registry#team/trainer:1", "docker.io/registry/team/trainer:1")


@pytest.mark.parametrize("text", ["a..io/b", "a-.io/b", "a.io:65536/b", f"{'a' * 64}.io/b", "a" * 256, "\u212a.io/b"])
def test_what_no_registry_could_serve_is_no_reference(text):
    with pytest.raises(InvalidImageError):
        parse_image(text)


@pytest.mark.parametrize(
    ("script", "findings"),
    [
        ("true && " * 2000 + SERVER, 1),
        (f"[ $EP_SIZE -gt {'9' * 5000} ] && {SERVER}", 0),
        (":\n" * 3000 + SERVER * 100 + '[ "$EP_SIZE" -gt 1 ] || exit\n' + SERVER, 100),
    ],
    ids=["chain", "number", "guard"],
)
def test_long_scripts_are_judged(project, script, findings):  # noqa: F811
    project.write(BENCHMARK, script)
    assert len(project.check("--select", "expert-parallel")) == findings


@pytest.mark.slow
def test_long_runs_of_what_a_pattern_looks_for_are_read(target):
    """A pattern that begins again at every repeat would run into the suite's timeout."""
    with pytest.raises(UserError, match="unresolved merge-conflict"):
        with_both_sides(CHANGELOG, b"<<<<<<< ours\n" * 100_000)
    assert swallowed_latex("$" + "a\tan " * 200_000) is None
    target("project-files").check(CHANGELOG, change_entry("*", link=json.dumps(f"http://a/{'1' * 10**6} x")).encode())


def test_a_conflict_within_the_ancestor_is_dropped_with_it():
    ancestor = "<<<<<<<<< Temporary\n=========\n>>>>>>>>> Temporary\n"
    conflict = f"<<<<<<< a\n{change_entry('a')}||||||| base\n{ancestor}=======\n{change_entry('b')}>>>>>>> b\n"
    merged = read_document(CHANGELOG, with_both_sides(CHANGELOG, conflict.encode())[0]).value
    assert [entry["config-keys"] for entry in merged] == [["a"], ["b"]]
