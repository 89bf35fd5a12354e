"""Fills HF_HOME with jobs' models and data ahead, for nodes without internet.

The runner does it, in the job's image: the login node lacks the libraries, whose caches differ between versions.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from rollcall.cluster.host.children import Command
from rollcall.cluster.images.cache import containers_of
from rollcall.cluster.images.container import RUNNER_VARIABLES
from rollcall.cluster.images.environment import site_environment, variables_of
from rollcall.cluster.images.preparation import Worker
from rollcall.cluster.state.kit import setup_script
from rollcall.cluster.state.snapshot import Snapshot
from rollcall.cluster.state.store import Store
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.spec import JobSpec
from rollcall.spec.lookup import data_sources
from rollcall.sweep.job import Job


def as_on_a_node(project: Path, runner: Runner, spec: JobSpec | None = None) -> AbstractContextManager[None]:
    return site_environment(setup_script(project, runner), variables_of(runner, spec), project)


def with_distinct_inputs(jobs: list[Job]) -> list[Job]:
    def inputs(job: Job) -> str:
        spec, data = job.spec, data_sources(job.spec.settings).values()
        return json.dumps([spec.model, spec.model_revision, spec.setting("teacher"), spec.image, spec.runner, *data])

    return list({inputs(job): job for job in jobs if not job.spec.setting("script")}.values())


def prefetch(project: Path, job: Job, worker: Worker) -> str | None:
    """Downloads a job's inputs, and returns the error if that fails. The job's image and overlay must be ready."""
    store = Store.of_project(project)
    make_shared(store.cache)
    with tempfile.TemporaryDirectory(dir=store.cache, prefix=".prefetch-") as scratch:
        spec, file = dataclasses.replace(job.spec, gpus=0), Path(scratch, "spec.json")
        spec.write(file)
        arguments = ["-m", "rollcall_runner.prefetch", str(file), "--online"]
        command = Command([sys.executable, *arguments], {**os.environ, **RUNNER_VARIABLES})
        for container in containers_of(project, [job]):
            if not container.is_ready:
                return "Its image is not ready for this machine."
            snapshot = Snapshot(store, project, [], [])
            snapshot.take()
            visible = [project, snapshot.folder.root]
            command = container.runner_command(spec, Path(scratch), snapshot.folder.code, visible, arguments)
        status, output = worker.execute(command)
    return "\n".join(output.strip().splitlines()[-8:]) if status else None
