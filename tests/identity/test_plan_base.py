"""What `plan` says of a change, and of work that is done."""

import os
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from tests.support.project import ENTRY, KEY, MASTER, change_entry

import rollcall
from rollcall.spec import JobResult

pytestmark = pytest.mark.slow
OTHER = f"{KEY}-b"
REWARD = "import helper, json\ndef score(text, answer): return json.load(open('key.json'))[answer]\n"


@pytest.fixture
def repo(project):
    """One entry with two seeds of 32 GPU-hours each, and one with a reward of its own."""
    own = ENTRY.replace(KEY, OTHER).replace("steps: 24", "reward: rewards:score")
    project.write(MASTER, ENTRY.replace("tp: 2", "tp: 2, seed: [0, 1]").replace("runner: node", "runner: boxed") + own)
    project.edit("steps: 24", "steps: 24\n      time-limit: 16h")
    for name, text in {"rewards.py": REWARD, "helper.py": "", "key.json": "{}"}.items():
        project.write(name, text)
    project.commit()
    return project


def changes(project, *arguments):
    jobs = project.plan("--base", "HEAD", *arguments)
    return [(job["change"], *job["causes"]) for job in jobs]


KEPT = ("kept",)
IMAGE = ("invalidated", "image: vllm/vllm-openai:v0.26.0 -> vllm/vllm-openai:v0.27.0")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[0, 1]", "[0, 1, 2]", [KEPT, KEPT, ("added", "new seed=2"), KEPT]),
        ("[0, 1]", "[2, 0]", [("added", "new seed=2"), KEPT, KEPT, ("removed", "dropped seed=1")]),
        ("v0.26.0", "v0.27.0", [IMAGE, IMAGE, KEPT]),  # the third job runs in no container
        ("steps: 24", "steps: 30", [*[("invalidated", "steps: 24 -> 30")] * 2, KEPT]),
        ("runner: node", "runner: cpu", [KEPT, KEPT, ("invalidated", "runner: node -> cpu")]),
        ("org/tiny", "org/large", [("invalidated", "model: org/tiny -> org/large")] * 3),
        ("16h", "20h\n      temperature: 1  # the default", [KEPT] * 3),
        (OTHER, f"{KEY}-renamed", [KEPT] * 3),
        ("name: first", "name: second", [KEPT] * 3),
        (
            "seed: [0, 1]",
            "seed: [0, 1, 2], steps: 30",
            [*[("invalidated", "steps: 24 -> 30")] * 2, ("added", "new seed=2"), KEPT],
        ),
    ],
)
def test_each_job_has_its_change_and_cause(repo, old, new, expected):
    repo.edit(old, new)
    assert changes(repo) == expected


@pytest.mark.parametrize(("name", "count"), [("helper.py", 1), ("key.json", 1), ("prompts.jsonl", 3)])
def test_an_edited_file_invalidates_the_jobs_that_read_it(repo, name, count):
    repo.append(name, "\n")
    expected = [KEPT] * (3 - count) + [("invalidated", f"{name} changed")] * count
    assert changes(repo) == expected
    repo.commit()
    assert [(each.kind, *each.causes) for each in rollcall.load(repo.root).changes("HEAD~1")] == expected


def test_a_file_that_holds_the_same_invalidates_nothing(repo):
    repo.git("config", "core.autocrlf", "true")
    repo.write("rewards.py", REWARD.replace("\n", "\r\n").encode())
    os.utime(repo.root / "key.json", (1, 1))
    repo.git("mv", "prompts.jsonl", "renamed.jsonl")
    repo.edit("prompts.jsonl", "renamed.jsonl")
    assert changes(repo) == [KEPT] * 3
    repo.append("renamed.jsonl", "\n")
    assert changes(repo) == [("invalidated", "data: prompts.jsonl -> renamed.jsonl")] * 3


def test_inputs_behind_a_link_above_the_project_and_in_a_folder(project, tmp_path):
    (project.root / "prompts.jsonl").rename(tmp_path / "real.jsonl")
    (project.root / "prompts.jsonl").symlink_to("../real.jsonl")
    project.edit("org/tiny", "./model")
    project.write("model/config.json", "{}")
    project.at(tmp_path).commit()
    project.write("model/README.md", "notes")
    project.git("add", "model")
    assert changes(project) == [KEPT]
    project.append("../real.jsonl", "\n")
    project.append("model/config.json", "\n")
    assert changes(project) == [("invalidated", "./model changed", "prompts.jsonl changed")]


def test_the_overlays_lock_reaches_jobs_in_containers(repo):
    repo.write("images/overlay-requirements.txt", "megatron-core\n")
    repo.git("add", "images")
    assert changes(repo) == [*[("invalidated", "images/overlay-requirements.txt changed")] * 2, KEPT]


def test_a_filter_narrows_both_sides_but_not_the_pairing(repo):
    repo.write(MASTER, repo.read(MASTER).partition(OTHER)[0].replace("steps: 24", "steps: 30").replace("0, 1", "0, 2"))
    steps, dropped = ("invalidated", "steps: 24 -> 30"), ("removed", "dropped seed=1")
    assert changes(repo) == [steps, ("added", "new seed=2"), dropped, ("removed", "dropped entry")]
    assert changes(repo, KEY, "--where", "seed=0,1") == [steps, dropped]
    assert changes(repo, "--where", "steps=30") == [steps, ("added", "new seed=2")]


def test_one_more_seed_costs_its_own_hours(repo):
    repo.edit("[0, 1]", "[0, 1, 2]")
    repo.append("perf-changelog.yaml", change_entry(KEY))
    for arguments in (["--changed"], ["--base", "main", KEY]):
        out = repo.run("plan", *arguments).out
        assert "3 jobs of 1 entry: at most 96.0 GPU-hours" in out
        assert "1 added, 0 invalidated, 2 kept, 0 removed. The change costs at most 32.0 GPU-hours." in out
        assert re.search(r"added +2 +1 +16:00h +32.0 +seed=2 \(new seed=2\)", out)


def test_the_summary_has_cost_and_memory_and_keeps_text_as_text(repo):
    repo.edit("launcher: enroot,", "launcher: enroot, gpu-memory-gib: 80,", "configs/runners.yaml")
    repo.edit(
        "steps: 24",
        r"""steps: 24
      stop: ['a `` | \| <img src=x> @all']""",
    )
    page = MarkdownIt().enable("table").render(repo.run("plan", "--base", "HEAD", "--format", "markdown").out)
    first = re.findall(r"<td>(.*?)</td>", page)[:7]
    memory = repo.plan(KEY)[0]["memory"]
    assert (first[0], *first[2:5]) == ("invalidated", f"<code>{KEY}</code>", "2", "64.0")
    assert float(first[5]) == max(memory["gpu_gib"].values())
    assert "&lt;img src=x&gt; @all]</code>" in first[1]
    assert "2 jobs cannot fit" in page


def test_online_the_summary_has_the_memory_of_a_model_that_is_not_cached(repo, hub):
    repo.edit("launcher: enroot,", "launcher: enroot, gpu-memory-gib: 80,", "configs/runners.yaml")
    hub.repos["models/org/tiny"] = "2" * 40
    shutil.rmtree(repo.root / "../hf")
    assert "memory" not in repo.plan("--base", "HEAD")[0]
    job = repo.plan("--base", "HEAD", "--online")[0]
    assert (job["change"], job["memory"]["host_gib"] > 0) == ("kept", True)


def test_a_base_that_cannot_be_used_is_explained(repo):
    assert "git knows no such commit" in repo.run("plan", "--base", "nowhere").err
    assert "Pass --base" in repo.run("plan", "--format", "markdown").err
    repo.edit("steps: 24", "stpes: 24")
    repo.commit()
    repo.edit("stpes", "steps")
    assert "has faults at HEAD" in repo.run("plan", "--base", "HEAD").out
    assert changes(repo) == [*[("added", "new entry")] * 2, KEPT]


def test_plan_says_what_is_done_without_asking_slurm(site, monkeypatch):
    project = site.project
    project.edit("tp: 2", "tp: 2, seed: [0, 1], time-limit: 16h")
    site.rollcall("submit")
    assert [job.get("done") for job in project.plan()] == [None, None]
    site.finish()
    JobResult("failed").write(site.ledger.store.run(site.specs()[1].id).result)
    monkeypatch.setenv("PATH", "")
    project.edit("[0, 1]", "[0, 1, 2]")
    assert [job.get("done") for job in project.plan()] == [True, None, None]
    project.edit(KEY, OTHER)
    assert "Already done: 1 job. Left to run: at most 64.0 GPU-hours." in project.run("plan").out
    project.append("rewards.py", "# edited\n")
    assert [(job.get("done"), job.get("repeats")) for job in project.plan()[:2]] == [
        (None, "rewards.py has changed"),
        (None, None),
    ]
