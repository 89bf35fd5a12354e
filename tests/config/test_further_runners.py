"""ROLLCALL_RUNNERS names a runners file outside the project, whose runners win."""

import pytest

from rollcall.config.project import load_project


@pytest.fixture
def mine(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ROLLCALL_RUNNERS", "~/mine.yaml")
    return tmp_path / "mine.yaml"


def test_its_runners_join_the_project_s_and_replace_them_whole(project, mine):
    mine.write_text("runners: {node: {executor: local, launcher: none}, new: {executor: slurm, launcher: none}}")
    runners = load_project(project.root).runners
    assert (runners["node"].executor, runners["node"].gpus_per_node) == ("local", 0)
    assert {"new", "boxed"} <= runners.keys()


def test_a_commit_s_files_are_judged_with_it_too(project, mine):
    mine.write_text("runners: {new: {executor: slurm, launcher: none, gpus-per-node: 8}}")
    project.edit("runner: node", "runner: new")
    project.commit()
    assert project.check("--base", "HEAD") == []
    assert [job["change"] for job in project.plan("--base", "HEAD")] == ["kept"]


@pytest.mark.parametrize(
    ("line", "rule"), [("launcher: none, partiton: a", "schema"), ("launcher: none, sbatch: {array: 1}", "sbatch")]
)
def test_its_faults_are_shown_at_their_lines(project, mine, line, rule):
    mine.write_text(f"runners:\n  node: {{executor: slurm, gpus-per-node: 8, {line}}}\n")
    findings = project.submission(offline=True).findings
    (finding,) = [each for each in findings if each.severity == "blocking"]
    assert (finding.rule, finding.place.file, finding.place.line) == (rule, str(mine), 2)
    assert line in finding.source


def test_a_file_that_is_not_there_is_an_error(project, mine):
    outcome = project.run("plan")
    assert outcome.status and f"ROLLCALL_RUNNERS names {mine}, which does not exist" in outcome.err
