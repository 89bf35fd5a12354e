"""What counts as an input, how often it is read, and what stops a job whose input has changed."""

import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rollcall.spec import RunFolder, UserError, fingerprints
from rollcall.spec.reads import noted_reads
from rollcall.spec.uncopied import check_unchanged
from rollcall.sweep import inputs
from rollcall.sweep.identity import request_of
from rollcall.sweep.named_files import named_files

COMPUTED = """\
import importlib, os, pathlib, sqlite3, subprocess
HERE = pathlib.Path(__file__).parent
def score(text, answer):
    for path in (HERE / "keys").iterdir():
        path.resolve().read_text()
    importlib.import_module("checks_" + answer)
    sqlite3.connect(answer + ".db").close()
    subprocess.run(["sh", answer + ".sh"])
    pathlib.Path("api_key.txt").read_text()
    pathlib.Path(os.environ["ANSWERS"], answer).read_text()
    pathlib.Path(os.__file__).read_text(), os.listdir("/etc")
    with open("cache.txt") as old, open("cache.txt", "a") as new:
        new.write(old.read() + "more")
    return 1
"""
AS_A_JOB = """\
import sys, pathlib
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.settings import RlSettings
from rollcall_runner.tasks.rewards.attempt import Attempt, Problem, Reply
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.user_reads import note_reads
folder = RunFolder(pathlib.Path(sys.argv[1]))
note_reads(JobSpec.read(folder.spec), folder, 0)
open("perf-changelog.yaml").close()  # the runner's own reads are none of the reward's
with Scorer(RlSettings({"reward": "rewards:score"}), pathlib.Path.cwd()) as scorer:
    assert scorer.score_now([Attempt(Problem("", [], "two"), Reply(""))])[0].parts == {}
"""


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("Path(__file__).with_name('near.json').read_text()", {"tasks/near.json"}),
        ("HERE.parent / 'assets' / 'key.csv'", {"assets/key.csv"}),
        ("os.path.join(ROOT, 'assets', 'key.csv')", {"assets/key.csv"}),
        ("open('bonus', 'rb'); row['assets']; '../outside.txt'", {"bonus", "../outside.txt"}),
        ("open('api_key.txt'); open('.env'); 'absent.json'; 'x' * 9; '~nobody-such/a.txt'", set()),
        ("LOG = 'assets/key.csv'; open(LOG, mode='a')", set()),
    ],
)
def test_files_that_a_reward_names(tmp_path, source, found):
    root = tmp_path / "project"
    for name in ("tasks/near.json", "assets/key.csv", "bonus", "api_key.txt", ".env", "../outside.txt", "tasks/a.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)
    assert named_files(root, {"tasks/a.py": root / "tasks/a.py"}) == found


def test_files_whose_names_a_reward_computes_count_once_it_has_run(site, monkeypatch):
    project, outside = site.project, site.project.root.parent / "two"
    outside.touch()
    monkeypatch.setenv("ANSWERS", str(outside.parent))
    project.write("rewards.py", COMPUTED)
    for name in ("keys/a.txt", "checks_two.py", "two.db", "two.sh", "api_key.txt", "cache.txt"):
        project.write(name, "")
    site.rollcall("submit")
    site.finish()
    (spec,) = site.specs()
    folder = site.ledger.store.run(spec.id)
    subprocess.run([sys.executable, "-c", AS_A_JOB, folder.root], cwd=spec.project_dir, check=True)
    inside = {"keys/", "keys/a.txt", "checks_two.py", "two.db", "two.sh"}
    assert {name for name, _ in noted_reads(folder)} == {*inside, str(outside)}
    assert "Nothing to queue" in site.rollcall("run")

    outside.write_text("corrected")
    assert site.states() == ["outdated"]
    with pytest.raises(UserError, match=f"{outside} has changed"):
        check_unchanged(spec, folder)
    assert project.plan()[0]["id"] != spec.id
    outside.write_text("")

    project.write("keys/a.txt", "corrected")
    project.write("keys/b.txt", "")
    assert site.states() == ["outdated"]
    with pytest.raises(UserError, match="keys/ has changed"):
        check_unchanged(spec, folder)
    outside.write_text("corrected")
    assert f"{outside}, keys/, keys/a.txt have changed" in site.rollcall("submit", "--yes")
    assert "Nothing to queue" in site.rollcall("submit")
    project.write("keys/a.txt", "edited again")
    assert Path(site.specs()[0].project_dir, "keys/a.txt").read_text() == "corrected"


def test_what_is_not_copied_stops_the_job_if_it_has_changed(site, tmp_path):
    project = site.project
    project.write("../outside.txt", "as submitted")
    project.append("rewards.py", f"MORE = {str(tmp_path / 'outside.txt')!r}\n")
    site.rollcall("submit")
    (spec,) = site.specs()
    folder = RunFolder(tmp_path / "run")
    project.write("key.json", "edited")
    project.write("model/README.md", "A model card.")
    (project.root / "model/model.safetensors").touch()
    check_unchanged(spec, folder)
    assert Path(spec.project_dir, "key.json").read_text() == '{"2": 1}'
    for name, cause in (("../outside.txt", "outside.txt"), ("model/model.safetensors", "model")):
        before = (project.root / name).read_bytes()
        project.write(name, before[:-1] + b"!")
        with pytest.raises(UserError, match=f"{cause} has changed since"):
            check_unchanged(spec, folder)
        project.write(name, before)

    former = {"contents": {"model": fingerprints.former_fingerprint(Path(spec.model))}}
    check_unchanged(dataclasses.replace(spec, provenance=former), folder)
    project.write("model/model.safetensors", b"trained on")
    with pytest.raises(UserError, match="model has changed since"):
        check_unchanged(dataclasses.replace(spec, provenance=former), folder)


def test_an_unchanged_file_is_read_once(site, monkeypatch):
    site.project.write("prompts.jsonl", site.project.read("prompts.jsonl") * 4000)
    time.sleep(0.05)  # what was written within the clock's last tick is not remembered
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or real_open(path, *a, **k))
    monkeypatch.setattr(inputs, "QUICK_BYTES", 2**20)
    assert site.project.plan()[0]["id"].endswith("-provisional")
    site.rollcall("submit")
    site.rollcall("submit", "--set", "seed=1")
    check_unchanged(site.specs()[0], RunFolder(site.project.root / "run"))
    site.finish()
    assert site.states() == ["succeeded"]
    assert site.project.plan("--set", "seed=1")[0]["id"] == site.specs()[0].id
    assert [opened.count(site.project.root / name) for name in ("model/model.safetensors", "prompts.jsonl")] == [1, 1]


def test_a_new_setting_at_the_old_behaviour_counts_as_absent(site):
    (plain,) = site.project.plan()
    same = ("data.long-prompts=drop", "eval.trained-problems=allow", "eval.top-p=1", "eval.top-k=0")
    assert site.project.plan(*(f"--set={each}" for each in same))[0]["id"] == plain["id"]
    others = ("eval.top-p=0.5", "eval.trained-problems=drop", "chat-template=none")
    assert len({plain["id"], *(site.project.plan("--set", each)[0]["id"] for each in others)}) == 4


def test_the_settings_of_0_1_keep_their_meaning():
    """If this fails, a default has changed: put the former one into `_OLD_BEHAVIOUR`, or old jobs pass for new."""
    specs = [json.loads(path.read_text()) for path in Path(__file__).parents[1].glob("formats/0.1/runs/*/spec.json")]
    stated = {spec["scenario"]: request_of(spec["scenario"], "", "", spec["settings"])["settings"] for spec in specs}
    lengths = {"steps", "max-prompt-len", "max-response-len", "save-interval"}
    sizes = {"gpus", "global-batch-size", "prompts-per-step", "samples-per-prompt"}
    assert {scenario: set(settings) for scenario, settings in stated.items()} == {
        "rl": {"data", "eval", "fixed-samples", "lr", "reward", "rollout", *lengths, *sizes},
        "replay": {"data", "engines", "gpus", "reward"},
        "fixed-seq-len": {"conc", "isl", "osl", "tp"},
    }
    assert [stated["rl"][name] for name in ("data", "eval", "rollout")] == [{}, {"data": {}}, {"engine": "embedded"}]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["shards", "shards/**/*.jsonl"])
def test_a_result_is_outdated_by_a_change_to_its_shards_alone(site, path):
    site.project.write("shards/train/0.jsonl", '{"prompt": "1 + 1", "answer": "2"}\n')
    site.project.edit("prompts.jsonl", f"'{path}'")
    site.rollcall("submit")
    site.finish()
    site.project.write("shards/notes.txt", "These are no rows.")
    assert site.states() == ["succeeded"]
    site.project.write("shards/train/1.jsonl", '{"prompt": "1 + 2", "answer": "3"}\n')
    assert site.states() == ["outdated"]
