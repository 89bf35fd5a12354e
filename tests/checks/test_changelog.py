"""The changelog rule, `changelog add` and `--changed`, in real git repositories."""

import codecs
import shutil

import pytest
from tests.support.project import ENTRY, KEY, MASTER, change_entry

CHANGELOG = "perf-changelog.yaml"
OTHER = f"{KEY}-b"


@pytest.fixture
def repo(project):
    """Two entries that share an anchor, and one that does not."""
    project.edit("{ path: prompts.jsonl }", "&data { path: prompts.jsonl }")
    project.append(MASTER, ENTRY.replace(KEY, OTHER).replace("{ path: prompts.jsonl }", "{ <<: *data }"))
    project.append(MASTER, ENTRY.replace(KEY, f"{KEY}-c").replace("steps: 24", "steps: 30"))
    project.write(CHANGELOG, change_entry("*"))
    project.commit()
    return project


def unrecorded(project, *arguments):
    findings = project.check("--select", "changelog", *arguments)
    return [key for each in findings if each["severity"] == "blocking" for key in each["message"].split("`")[1::2]]


def changed(project):
    return [job["key"] for job in project.plan("--changed")]


def test_a_changed_anchor_names_each_entry_that_uses_it(repo):
    repo.edit("&data { path: prompts.jsonl", "&data { shuffle: false, path: prompts.jsonl")
    assert unrecorded(repo) == [KEY, OTHER]
    assert repo.submission(keys=[f"{KEY}-c"]).blocked
    repo.append(CHANGELOG, change_entry("*-b"))
    assert unrecorded(repo) == [KEY]
    assert changed(repo) == [OTHER]


def test_what_keeps_the_meaning_needs_no_entry(repo):
    repo.edit("{ gpus: 2, tp: 2 }", '{ tp: "2", seed: 0, gpus: 2 }  # a comment')
    repo.edit("{ <<: *data }", "{ path: prompts.jsonl }")
    repo.git("mv", MASTER, "configs/renamed-master.yml")
    assert repo.check() == []
    repo.commit()
    assert repo.check() == []


def test_a_repeated_entry_counts_but_a_filled_in_link_does_not(repo):
    repo.edit("steps: 30", "steps: 31")
    repo.edit("pull/1", "pull/2", CHANGELOG)
    assert unrecorded(repo) == [f"{KEY}-c"]
    repo.append(CHANGELOG, repo.read(CHANGELOG))
    assert repo.check() == []


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (change_entry(KEY, link="TBD"), [("changelog", "warning")]),
        (change_entry(KEY, link="soon"), [("changelog", "blocking")]),
        (change_entry("absent"), [("changelog", "warning")]),
        (f"- config-keys: [{KEY}]\n  description: [why]\n", [("schema", "blocking")]),
        (change_entry(KEY).replace("[why]", "[]"), [("schema", "blocking")]),
    ],
)
def test_only_new_entries_are_judged(repo, entry, expected):
    repo.append(CHANGELOG, entry)
    assert [found[:2] for found in repo.found("--base", "HEAD")] == expected
    repo.commit()
    repo.append(MASTER, "# a comment\n")
    repo.commit()
    assert repo.check() == []


def test_a_removed_entry_is_a_warning_until_it_is_named(repo):
    repo.write(MASTER, repo.read(MASTER).partition(f"{KEY}-c")[0])
    assert repo.found() == [("changelog", "warning", 1)]
    assert repo.run("changelog", "add", "-m", "Retire it", "--pr-link", "https://example.org/pull/2").status == 0
    assert repo.check() == []


def test_a_branch_is_compared_with_its_merge_base(repo):
    repo.git("switch", "-c", "work")
    repo.edit("steps: 30", "steps: 31")
    repo.commit()
    repo.append(MASTER, "# a later commit\n")
    repo.commit()
    repo.git("switch", "main")
    repo.edit("steps: 24", "steps: 25")
    repo.append(CHANGELOG, change_entry("*"))
    repo.commit()
    repo.git("switch", "work")
    assert unrecorded(repo) == unrecorded(repo, "--base", "main") == [f"{KEY}-c"]
    repo.git("switch", "--detach")
    assert unrecorded(repo) == [f"{KEY}-c"]


def test_skipping_the_hook_on_the_default_branch_escapes_nothing(repo):
    repo.edit("steps: 30", "steps: 31")
    repo.commit()
    repo.write("notes.txt", "a later commit")
    repo.commit()
    assert repo.submission().blocked
    repo.append(MASTER, "# nor does an edit on top hide it\n")
    assert unrecorded(repo) == [f"{KEY}-c"]
    repo.run("changelog", "add", "-m", "More steps")
    assert not repo.submission().blocked
    assert changed(repo) == [f"{KEY}-c"]


def test_changes_are_counted_from_the_last_submission(repo):
    repo.submission().record()
    assert changed(repo) == []
    repo.edit("steps: 30", "steps: 31")
    repo.commit()
    repo.edit("{ <<: *data }", "{ <<: *data, split: test }")
    repo.append(CHANGELOG, change_entry(OTHER))
    repo.commit()
    assert unrecorded(repo) == [f"{KEY}-c"]
    repo.append(CHANGELOG, change_entry("*-c"))
    repo.commit()
    submission = repo.submission(changed=True)
    assert [job.spec.key for job in submission.jobs] == changed(repo) == [OTHER, f"{KEY}-c"]
    submission.record()
    assert changed(repo) == []


def test_changed_heeds_the_scenario_type(repo):
    repo.append(MASTER, "# edited\n")
    repo.append(CHANGELOG, change_entry(KEY) + "  scenario-type: [fixed-seq-len]\n" + change_entry(OTHER))
    assert changed(repo) == [OTHER]


def test_a_first_commit_is_only_warned_of(project):
    project.git("init", "-b", "main")
    assert project.check() == project.check("--base", "HEAD") == []
    (project.root / CHANGELOG).unlink()
    assert project.found() == [("changelog", "warning", 1)]
    project.commit()
    assert project.found() == [("changelog", "warning", 1)]


def test_a_shallow_clone_says_what_it_cannot_see(repo, tmp_path):
    repo.edit("steps: 30", "steps: 31")
    repo.commit()
    repo.git("clone", "--depth=1", repo.root.as_uri(), tmp_path / "shallow")
    clone = repo.at(tmp_path / "shallow")
    assert [(f["severity"], "--unshallow" in f["fix"]) for f in clone.check()] == [("warning", True)]
    assert "--unshallow" in clone.run("check", "--base", "HEAD~1").err
    clone.git("fetch", "--unshallow")
    assert unrecorded(clone) == [f"{KEY}-c"]


def test_a_worktree(repo, tmp_path):
    repo.git("worktree", "add", "-b", "work", tmp_path / "tree")
    tree = repo.at(tmp_path / "tree")
    tree.edit("steps: 30", "steps: 31")
    assert (unrecorded(tree), unrecorded(repo)) == ([f"{KEY}-c"], [])


def test_a_project_below_the_repositorys_root(project, tmp_path):
    project.at(tmp_path).commit()
    project.edit("steps: 24", "steps: 25")
    assert unrecorded(project) == [KEY]
    assert f"file=project/{MASTER}," in project.run("check", "--format", "github").out


@pytest.mark.parametrize("lacking", ["repository", "program"])
def test_without_git_jobs_can_still_be_submitted(repo, monkeypatch, lacking):
    repo.edit("steps: 30", "steps: 31")
    if lacking == "program":
        monkeypatch.setenv("PATH", "")
    else:
        shutil.rmtree(repo.root / ".git")
    assert "Without git" in repo.run("check").out
    assert len(repo.submission().jobs) == 3
    assert repo.run("changelog", "add", "-m", "why").status == 1
    assert repo.run("changelog", "add", "*-c", "-m", "why").status == 0


def test_a_hook_judges_what_is_staged(repo, monkeypatch):
    repo.edit("steps: 30", "steps: 31")
    repo.git("add", MASTER)
    repo.append(CHANGELOG, change_entry("*-c"))
    repo.append(MASTER, "not: [staged")
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))
    assert repo.found() == [("changelog", "blocking", 31)]
    repo.git("add", CHANGELOG)
    assert repo.check() == []


OLD = "# kept\n- config-keys:  ['*']   # odd spacing\n  description: [why]\n  pr-link: https://example.org/pull/1"


@pytest.mark.parametrize(
    "content",
    [
        OLD.encode(),
        codecs.BOM_UTF8 + f"{OLD}\n".replace("\n", "\r\n").encode(),
        f"{OLD}\n".encode("utf-16"),
        "\n".join(f"  {line}" for line in OLD.split("\n")).encode(),
        b"# only a comment\n",
        b"",
    ],
    ids=["no last newline", "windows", "utf-16", "indented", "comment", "empty"],
)
def test_add_appends_and_keeps_every_byte(repo, content):
    repo.write(CHANGELOG, content)
    repo.commit()
    repo.edit("steps: 30", "steps: 31")
    assert repo.run("changelog", "add", "-m", 'Why: "more" # steps é', "-m", "no").status == 0
    after = (repo.root / CHANGELOG).read_bytes()
    assert after.startswith(content)
    assert b"\r\n" not in content or after.count(b"\n") == after.count(b"\r\n")
    assert [found[:2] for found in repo.found()] == [("changelog", "warning")]
    assert changed(repo) == [f"{KEY}-c"]
    assert "Nothing to add" in repo.run("changelog", "add", "-m", "again").out


@pytest.mark.parametrize("content", ["a: [", "[{config-keys: [a], description: [b], pr-link: TBD}]"])
def test_add_leaves_a_file_that_it_cannot_continue(repo, content):
    repo.write(CHANGELOG, content)
    assert repo.run("changelog", "add", KEY, "-m", "why").status == 1
    assert repo.read(CHANGELOG) == content


def test_add_continues_an_empty_list(repo):
    repo.write(CHANGELOG, "[]\n")
    assert repo.run("changelog", "add", KEY, "-m", "why").status == 0
    assert changed(repo) == [KEY]
