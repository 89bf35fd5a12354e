"""Turns a selection into the jobs that may be queued, or into the findings that stop them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rollcall.checks.causes import by_cause
from rollcall.checks.context import Context
from rollcall.checks.engine import as_findings, run_rules
from rollcall.checks.finding import Finding, blocks
from rollcall.checks.rules import CONFIG_RULES
from rollcall.config.project import Project, load_project
from rollcall.spec import UserError
from rollcall.sweep.expand import TooManyJobsError
from rollcall.sweep.job import Job, build_jobs
from rollcall.sweep.select import Selection, select


@dataclass(frozen=True)
class Submission:
    context: Context
    findings: list[Finding]
    jobs: list[Job]  # none where a finding blocks

    @property
    def project(self) -> Project:
        return self.context.project

    @property
    def blocked(self) -> bool:
        return blocks(self.findings)

    def record(self) -> None:
        """Records what was resolved, once the jobs are queued.

        `plan` then shows their ids and counts changes from here.
        """
        base = self.context.base
        self.context.resolved.record(base.default_branch_head if base else None)


def prepare_submission(
    root: Path, selection: Selection, *, offline: bool, dry_run: bool = False, update_revisions: bool = False
) -> Submission:
    """Selects jobs, resolves their images and revisions, and runs every rule on them. It writes nothing."""
    context = Context(
        load_project(root, selection.configs), offline=offline, dry_run=dry_run, update_revisions=update_revisions
    )
    find_base(context)
    findings = _select(context, selection) or by_cause(context.project, run_rules(context, CONFIG_RULES))
    jobs = [] if blocks(findings) else build_jobs(context.project, context.points, context.resolved)
    return Submission(context, findings, list({job.id: job for job in jobs}.values()))


def plan_jobs(root: Path, selection: Selection, base: str | None = None, online: bool = False) -> Submission:
    """Lists the jobs that a submission would have, from what is known here. Only unreadable files stop it."""
    context = Context(load_project(root, selection.configs), offline=not online)
    if selection.changed or base is not None:
        find_base(context, base)
    findings = as_findings(context, "schema", context.project.problems) or _select(context, selection)
    if selection.changed and not findings:
        findings = run_rules(context, ["schema"])
    if online and not findings:
        run_rules(context, ["hub", "fit"])  # for the revisions and the models' configs that they fetch
    jobs = [] if findings else build_jobs(context.project, context.points, context.resolved, quick=True)
    return Submission(context, by_cause(context.project, findings) if findings else [], jobs)


def find_base(context: Context, name: str | None = None) -> None:
    from rollcall.checks.history import base_at, default_base
    from rollcall.config.git import Git

    if git := Git.find(context.project.root):
        context.base = default_base(git, context.project) if name is None else base_at(git, context.project, name)
    elif name is not None:
        raise UserError(f"--base {name}: the project is not in a git repository.")


def _select(context: Context, selection: Selection) -> list[Finding]:
    if selection.changed and not context.base:
        raise UserError("--changed compares with an earlier commit, but the project is not in a git repository.")
    context.selected = []
    try:
        context.selected = select(context.project, selection, context.new_changes if selection.changed else ())
    except TooManyJobsError as error:
        return as_findings(context, "schema", [error.problem])
    except UserError:
        if not context.project.problems:  # else the entry asked for may be in a file that cannot be read
            raise
    return []
