"""Imports images ahead of their jobs, and lists and prunes the imported ones."""

from __future__ import annotations

import platform
import textwrap
from pathlib import Path

from rollcall.api.dialogue import Dialogue
from rollcall.checks.submission import plan_jobs, prepare_submission
from rollcall.cluster.host.team_umask import team_umask
from rollcall.cluster.images import cache
from rollcall.cluster.images.prefetching import as_on_a_node, prefetch, with_distinct_inputs
from rollcall.cluster.images.preparation import LogWorker, prepare
from rollcall.cluster.state.failures import failure_body
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.batching import check_images
from rollcall.config.team import make_shared, share, under_umask
from rollcall.spec import UserError
from rollcall.spec.hub_cache import hf_home
from rollcall.spec.lookup import data_paths
from rollcall.sweep.job import Job
from rollcall.sweep.select import Selection


def import_images(root: Path, selection: Selection, with_inputs: bool, dialogue: Dialogue) -> bool:
    """Imports the selected jobs' images and builds their overlays. Returns whether all went well."""
    checked = prepare_submission(root, selection, offline=False)
    dialogue.stop_if_blocked(checked.findings)
    check_images(checked.jobs)
    containers = cache.containers_of(root, checked.jobs)
    if not containers:
        dialogue.tell("No selected job uses a container.")
    checked.record()
    failed = False
    for container in containers:
        dialogue.tell(f"{container.reference} for {container.runner.arch}")
        log = _import_log(container.cache)
        worker = LogWorker(log, lambda stage, log=log: dialogue.tell(f"  {stage}; see {log}"))  # type: ignore[misc]
        runs_here = container.runner.arch == platform.machine()
        with as_on_a_node(root, container.runner):
            problem = prepare(container, worker, with_overlay=runs_here)
        if problem:
            dialogue.warn(failure_body(problem))
            failed = True
        else:
            dialogue.tell(f"  ready: {container.squash_file}")
            if not container.is_ready:
                dialogue.tell(
                    "  its overlay needs a machine of its architecture: run this on one, or leave it to a job"
                )
    if with_inputs and not failed:
        failed = not _prefetch(root, checked.jobs, dialogue)
    return not failed


def cached_images(root: Path, dialogue: Dialogue) -> list[cache.Cached]:
    plan = plan_jobs(root, Selection())
    dialogue.show(plan.findings)
    if plan.blocked:
        raise UserError("The configs must be readable, to tell what is in use.")
    return cache.cached(plan.project, plan.jobs)


def prune_images(root: Path, unused: list[cache.Cached], yes: bool, dialogue: Dialogue) -> bool:
    """Removes the items, and returns whether it did. It asks first if one lies in a cache that others may share."""
    own = Store.of_project(root).cache
    shared = any(not item.path.is_relative_to(own) for item in unused)
    question = "Other projects may share this cache-dir, and want these for jobs that they have yet to queue. Remove?"
    if shared and not yes and not dialogue.ask(question, "Pass --yes."):
        return False
    for item in unused:
        cache.prune(item)
    return True


def _import_log(folder: Path) -> Path:
    make_shared(folder)
    (log := folder / "import.log").touch()
    share(log)
    return log


def _prefetch(project: Path, jobs: list[Job], dialogue: Dialogue) -> bool:
    """Downloads the jobs' models and data, and returns whether all went well."""
    log, problems, homes = _import_log(Store.of_project(project).cache), [], set()
    for job in with_distinct_inputs(jobs):
        inputs = " and ".join([job.spec.model, *data_paths(job.spec.settings).values()])
        dialogue.tell(f"{inputs}\n  downloading; see {log}")
        assert job.runner, "the checks stop a job without a runner"
        with as_on_a_node(project, job.runner, job.spec), under_umask(team_umask()):
            problem = prefetch(project, job, LogWorker(log))
            homes.add(str(hf_home()))
        if problem:
            dialogue.warn(textwrap.indent(f"{job.spec.origin}: {problem}", "  "))
            problems.append(problem)
    if homes and not problems:
        dialogue.tell(
            f"Models and data are in {' and '.join(sorted(homes))}. Submit with that HF_HOME and HF_HUB_OFFLINE=1."
        )
    return not problems
