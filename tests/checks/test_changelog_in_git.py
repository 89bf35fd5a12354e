"""The changelog under real merges and rebases, in hooks, and with the user's own git settings."""

import json
import subprocess

import pytest
import yaml
from tests.support.project import ENTRY, KEY, MASTER, change_entry

from rollcall.registry.lock import Pin, write_lock
from rollcall.registry.reference import parse_image

pytestmark = pytest.mark.slow
CHANGELOG = "perf-changelog.yaml"
KEYS = [f"{KEY}-{number}" for number in range(6)]
LINK = "https://example.org/pull/2"


@pytest.fixture
def repo(project):
    project.write(MASTER, "".join(ENTRY.replace(KEY, key).replace("24", f"2{key[-1]}") for key in KEYS))
    project.write(CHANGELOG, change_entry("*"))
    project.commit()
    return project


def descriptions(repo):
    return sorted(entry["description"][0] for entry in yaml.safe_load(repo.read(CHANGELOG)))


def blocking(repo, *arguments):
    return [f for f in repo.check("--select", "schema,changelog", *arguments) if f["severity"] == "blocking"]


def in_the_hook(repo, monkeypatch):
    repo.git("add", "--all")
    with monkeypatch.context() as hook:
        hook.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))
        return [finding["message"] for finding in blocking(repo)]


@pytest.mark.parametrize(
    ("how", "style", "texts"),
    [
        ("merge", "merge", ["Tune", "Tune"]),
        ("rebase", "merge", ["Raise lr", "More steps"]),
        ("merge", "zdiff3", ["Raise lr", "More steps"]),
        ("rebase", "diff3", ["Tune", "Tune"]),
    ],
)
def test_two_branches_entries_merge_whole_however_alike_they_are(repo, how, style, texts):
    repo.git("branch", "work")
    for branch, text, steps in zip(("main", "work"), texts, ("steps: 20", "steps: 25"), strict=True):
        repo.git("switch", branch)
        repo.edit(steps, f"{steps}0")
        assert "Commit that file too" in repo.run("changelog", "add", *KEYS, "-m", text).out
        assert "Commit that file too" not in repo.run("changelog", "add", *KEYS, "-m", "Again").out
        repo.commit()
    repo.edit("pr-link: TBD", f"pr-link: {LINK}", CHANGELOG)
    repo.commit()
    repo.git("-c", f"merge.conflictStyle={style}", how, "main")
    entries = yaml.safe_load(repo.read(CHANGELOG))[1:]
    assert sorted((*entry["description"], entry["pr-link"]) for entry in entries) == sorted(
        [(texts[0], "TBD"), ("Again", "TBD"), (texts[1], LINK), ("Again", LINK)]
    )
    assert all(entry["config-keys"] == KEYS for entry in entries)
    assert repo.check("--select", "schema,changelog") == []


def test_a_link_filled_in_on_one_branch_merges_with_anothers_entry(repo):
    repo.run("changelog", "add", KEYS[0], "-m", "First")
    repo.commit()
    repo.git("branch", "work")
    repo.edit("TBD", LINK, CHANGELOG)
    repo.commit()
    repo.git("switch", "work")
    repo.run("changelog", "add", KEYS[1], "-m", "Second")
    repo.commit()
    repo.git("merge", "main")
    assert [entry["pr-link"] for entry in yaml.safe_load(repo.read(CHANGELOG))[1:]] == [LINK, "TBD"]


def test_add_keeps_the_users_own_attributes(repo):
    repo.write(".gitattributes", "*.png binary")
    repo.run("changelog", "add", KEYS[0], "-m", "why")
    assert repo.read(".gitattributes") == f"*.png binary\n/{CHANGELOG} merge=union\n"
    repo.write(".gitattributes", "*.yaml merge=text\n")
    repo.run("changelog", "add", KEYS[0], "-m", "why")
    assert repo.read(".gitattributes") == "*.yaml merge=text\n"


def block_entry(key, text):
    return f"\n- config-keys:\n    - {key}\n  description:\n    - {text}\n  pr-link: TBD\n"


def merge_handwritten_entries(repo, *options):
    repo.git("branch", "work")
    for branch, key, text in (("main", KEYS[0], "Raise lr"), ("work", KEYS[1], "More steps")):
        repo.git("switch", branch)
        repo.append(CHANGELOG, block_entry(key, text))
        repo.commit()
    return subprocess.run(["git", *options, "merge", "main"], cwd=repo.root, capture_output=True).returncode


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_the_advice_on_a_conflict_inside_entries_keeps_both(repo, style):
    assert merge_handwritten_entries(repo, "-c", f"merge.conflictStyle={style}") == 1
    (finding,) = blocking(repo)
    assert "rollcall changelog restore" in finding["fix"]
    assert "rollcall changelog restore" in repo.run("changelog", "add", KEYS[0], "-m", "why").err
    assert repo.run("changelog", "restore").out.startswith("Restored 1 entry")
    assert (descriptions(repo), blocking(repo)) == (["More steps", "Raise lr", "why"], [])
    assert repo.run("changelog", "restore").out.startswith("Nothing to restore")


def test_restore_takes_a_link_that_the_other_side_filled_in(repo):
    old = block_entry(KEYS[0], "First").removesuffix("  pr-link: TBD\n")
    ours = f"  pr-link: TBD\n{block_entry(KEYS[1], 'Second')}"
    conflict = f"{change_entry('*')}{old}<<<<<<< HEAD\n{ours}=======\n  pr-link: {LINK}\n>>>>>>> main\n"
    repo.write(CHANGELOG, conflict.replace("\n", "\r\n").encode())
    assert repo.run("changelog", "restore").status == 0
    assert [entry["pr-link"] for entry in yaml.safe_load(repo.read(CHANGELOG))[1:]] == [LINK, "TBD"]


def test_handwritten_entries_that_a_union_joins_block_and_neither_is_to_be_removed(repo):
    repo.write(".gitattributes", f"{CHANGELOG} merge=union\n")
    repo.commit()
    assert merge_handwritten_entries(repo) == 0
    assert "If a merge has joined two entries" in blocking(repo)[0]["fix"]


def test_keeping_one_side_of_a_conflict_is_caught_before_and_after_the_commit(repo, monkeypatch):
    merge_handwritten_entries(repo)
    repo.git("checkout", "--ours", CHANGELOG)
    (message,) = in_the_hook(repo, monkeypatch)
    assert message == f"{CHANGELOG} has lost 1 entry since the merge base with main: `Raise lr`."
    repo.commit()
    assert [finding["message"] for finding in blocking(repo)] == [message]
    repo.run("changelog", "restore")
    assert (descriptions(repo), blocking(repo)) == (["More steps", "Raise lr", "why"], [])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (block_entry(KEYS[0], "Raise teh lr to 2e-6"), "", ["blocking"]),
        ("2e-6", "3e-6", ["blocking"]),
        ("teh", "the", ["warning"]),
        (block_entry("retired", "Long ago"), "", ["warning"]),
        ("TBD", LINK, []),
    ],
    ids=["removed", "replaced", "corrected", "pruned", "linked"],
)
def test_an_old_entry_may_be_corrected_but_not_removed(repo, old, new, expected):
    repo.append(CHANGELOG, block_entry(KEYS[0], "Raise teh lr to 2e-6") + block_entry("retired", "Long ago"))
    repo.commit()
    repo.edit(old, new, CHANGELOG)
    assert [finding["severity"] for finding in repo.check("--select", "changelog")] == expected


def test_one_entry_covers_a_branchs_follow_up_commits(repo, monkeypatch):
    repo.git("switch", "-c", "work")
    repo.edit("steps: 20", "steps: 30")
    assert in_the_hook(repo, monkeypatch) == [finding["message"] for finding in blocking(repo)] != []
    repo.run("changelog", "add", "-m", "More steps")
    repo.commit()
    repo.edit("steps: 30", "steps: 31")
    assert in_the_hook(repo, monkeypatch) == blocking(repo) == []
    assert "Nothing to add" in repo.run("changelog", "add", "-m", "Again").out
    repo.edit("steps: 21", "steps: 32")
    repo.commit()  # it skips the hook, which the next commit does not
    assert in_the_hook(repo, monkeypatch) == [finding["message"] for finding in blocking(repo)] != []


def lock(repo, digit):
    write_lock(repo.root, {str(parse_image("vllm/vllm-openai:v0.26.0")): Pin(f"sha256:{digit * 64}", ("x86_64",))})


def test_a_moved_digest_needs_an_entry_but_a_first_lock_does_not(repo):
    repo.edit("steps: 20", "steps: 30")
    repo.write(MASTER, repo.read(MASTER).replace("runner: node", "runner: boxed", 2))
    repo.run("changelog", "add", "-m", "Use containers")
    repo.commit()
    lock(repo, "1")
    repo.commit()
    assert (blocking(repo), len(repo.plan("--changed"))) == ([], 2)
    lock(repo, "2")
    for step in (lambda: None, repo.commit):
        step()
        (finding,) = blocking(repo)
        assert finding["message"].startswith(f"`{KEYS[0]}`, `{KEYS[1]}` were changed")
        assert "the digest of " in finding["message"]
    repo.run("changelog", "add", "-m", "Follow the tag")
    assert blocking(repo) == []
    assert [(job["key"], job["change"]) for job in repo.plan("--changed")] == [(k, "invalidated") for k in KEYS[:2]]


def test_no_git_setting_changes_what_is_read(repo, tmp_path, monkeypatch):
    repo.edit("steps: 20", "steps: 30")
    repo.edit("steps: 21", "steps: 31")
    repo.append(CHANGELOG, change_entry(KEYS[1]))
    repo.commit()
    usual = repo.check(), repo.plan("--changed"), repo.plan("--base", "HEAD~1")
    assert (len(usual[0]), len(usual[1])) == (1, 1)

    signer = tmp_path / "gpg"  # it signs anything, and talks while it verifies
    signer.write_text(
        "#!/bin/sh\ncat >/dev/null\nprintf 'gpg: Good signature\\n[GNUPG:] SIG_CREATED \\n' >&2\n"
        "printf -- '-----BEGIN PGP SIGNATURE-----\\n\\nx\\n-----END PGP SIGNATURE-----\\n'\n"
    )
    signer.chmod(0o755)
    settings = {"log.showSignature": "true", "gpg.program": signer, "log.follow": "true", "color.ui": "always"}
    settings |= {"diff.relative": "true", "diff.renames": "copies", "log.decorate": "full", "core.abbrev": "4"}
    for name, value in settings.items():
        repo.git("config", name, value)
    repo.git("commit", "--amend", "--no-edit", "-S")
    assert "Good signature" in repo.git("log", "-1", "--format=%H")
    repo.git("tag", "main", "HEAD~1")
    monkeypatch.setenv("GIT_GLOB_PATHSPECS", "1")
    assert (repo.check(), repo.plan("--changed"), repo.plan("--base", "HEAD~1")) == usual


@pytest.fixture
def forty(project):
    """Forty entries that take all from one anchor."""
    keys = [f"{KEY}-{number}" for number in range(40)]
    anchor = ENTRY.replace(f"{KEY}:", ".shared: &shared").replace("runner: node", "runner: boxed")
    project.write(MASTER, anchor + "".join(f"{key}: {{<<: *shared}}\n" for key in keys))
    lock(project, "1")
    project.commit()
    return keys


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ("v0.26.0", "v0.36.0", ["image-pullable", "changelog"]),
        ("steps: 24", "stpes: 24", ["schema"]),
        ("  framework: vllm\n", "", ["schema"]),
        ("prefix: tiny", "prefix: tinny", ["changelog", "model-prefix"]),
    ],
)
def test_a_cause_that_reaches_forty_entries_is_one_finding_that_lists_them(project, forty, old, new, rules):
    project.edit(old, new)
    findings = project.check()
    assert [finding["rule"] for finding in findings] == rules
    assert all(f"`{key}`" in json.dumps(findings[-1]) for key in forty)


def test_each_cause_has_its_own_finding(repo):
    repo.write(MASTER, repo.read(MASTER).replace("v0.26.0", "v0.36.0", 4).replace("steps: 25", "steps: 35"))
    first, second = (finding["message"] for finding in repo.check())
    assert first.startswith(f"{', '.join(f'`{key}`' for key in KEYS[:4])} were changed since HEAD (image),")
    assert second.startswith(f"`{KEYS[5]}` was changed since HEAD (steps),")
