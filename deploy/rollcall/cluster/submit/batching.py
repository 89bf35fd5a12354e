"""Turns jobs into batches, refusing on the login node whatever would fail on a compute node."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import re
from pathlib import Path

from rollcall.cluster.host.site import Site
from rollcall.cluster.images.container import (
    cache_folder,
    check_mountable,
    enroot_reference,
    model_paths,
)
from rollcall.cluster.images.passing import passed_variables
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.state.ledger import JobInfo
from rollcall.cluster.state.snapshot import Snapshot
from rollcall.cluster.state.store import Store
from rollcall.cluster.submit.gates import Gates
from rollcall.cluster.submit.job_readers import JobReaders, config_of
from rollcall.cluster.submit.local_slots import local_devices
from rollcall.cluster.submit.resources import sbatch_options
from rollcall.config.runner import Runner
from rollcall.evidence.bundles.origin import with_origin
from rollcall.registry.resolved import Resolved
from rollcall.spec import JobSpec, UserError
from rollcall.spec.fingerprints import hash_of_json
from rollcall.spec.hub_cache import hf_home
from rollcall.spec.lookup import data_paths, planned_steps
from rollcall.sweep.job import Job
from rollcall.sweep.readers import is_narrower_than_usual, readers_of
from rollcall.sweep.sources import local_path, template_file
from rollcall.wording import one_line


def job_infos(store: Store, project: Path, jobs: list[Job]) -> list[JobInfo]:
    """Returns the jobs' ledger rows. Others can read the ledger, so a private config's free text becomes a hash."""
    is_private = functools.cache(
        lambda config: is_narrower_than_usual(readers_of([project / config], store.root), store.root)
    )

    def label(job: Job) -> str:
        if not is_private(config_of(job.spec)):
            return job.label
        texts = job.distinction.items()
        return " ".join(f"{key}={f'#{hash_of_json(text)[:6]}' if ' ' in text else text}" for key, text in texts)

    return [
        JobInfo(
            job.id,
            job.spec.key,
            one_line(f"{job.spec.name} {label(job)}"),
            planned_steps(job.spec.settings),
            job.identity.work,
        )
        for job in jobs
    ]


def batches_of(
    store: Store, resolved: Resolved, jobs: list[Job], site: Site, gates: Gates
) -> tuple[list[Batch], Snapshot]:
    """Groups the jobs by runner and size, and by scenario in an entry with gates. Nothing is written yet."""
    if match := re.search(r"[%:\\\x00-\x1f\x7f]", str(store.root)):
        raise UserError(
            f"The runs folder {str(store.root)!r} holds {match[0]!r}, which Slurm, submitit or PYTHONPATH would "
            "misread. Set ROLLCALL_RUNS to a folder without it."
        )
    check_images(jobs)
    project = resolved.root
    groups: dict[tuple[Runner, int, int, int, object], list[Job]] = {}
    for job in map(JobReaders(store.root, resolved).new, jobs):
        assert job.runner, "the checks stop a job without a runner"
        place = gates.scenario_of(job), (gate := gates.awaited_by(job)) and (gate.name, gate.gives)
        size = (job.runner, job.spec.gpus, job.spec.nodes, job.time_limit_minutes, place)
        groups.setdefault(size, []).append(job)
    data = {path for job in jobs for path in data_paths(job.spec.settings).values()}
    snapshot = Snapshot(store, project, {size[0] for size in groups}, _inputs(project, jobs), data)
    batches = [
        dataclasses.replace(_batch(store, project, size[0], group, snapshot, site), after=gates.awaited_by(group[0]))
        for size, group in groups.items()
    ]
    return batches, snapshot


def check_images(jobs: list[Job]) -> None:
    """Refuses the images that a relaxed policy lets through, but that no node could start."""
    for job in {(job.spec.image, job.runner): job for job in jobs if job.spec.image}.values():
        place, launcher = f"{job.spec.origin}: the image {job.spec.image}", job.runner and job.runner.launcher
        if job.image is None:
            raise UserError(f"{place} is neither a registry's image nor a .sqsh or .sif file. Correct it.")
        if isinstance(job.image, Path):
            if not job.spec.image_digest:
                raise UserError(f"{place} does not exist: there is no file {job.image}. Correct it.")
            wanted = {"enroot": ".sqsh", "pyxis": ".sqsh", "apptainer": ".sif"}.get(str(launcher))
            if wanted and (wanted == ".sif") != (job.image.suffix == ".sif"):
                raise UserError(f"{place} is not for {launcher}, which starts {wanted} files. Use another launcher.")
            check_mountable(job.image)


def _inputs(project: Path, jobs: list[Job]) -> set[Path]:
    return {
        file
        for name in {name for job in jobs for name in _copied(job)}
        if (file := local_path(project, name)).is_file()
    }


def _copied(job: Job) -> tuple[str, ...]:
    settings = job.spec.settings
    return (*job.files, *data_paths(settings).values(), *filter(None, [template_file(settings)]))


def _batch(store: Store, project: Path, runner: Runner, group: list[Job], snapshot: Snapshot, site: Site) -> Batch:
    spec, minutes = group[0].spec, group[0].time_limit_minutes
    if runner.executor == "local":
        _check_local(runner, spec)
    elif site.is_asked:
        _check_python(runner)
    if runner.uses_container:
        _check_container(store, project, runner, [job.spec for job in group])
    host_bytes = max(job.fit.host_bytes if job.fit else 0 for job in group)
    return Batch(
        runner=runner,
        minutes=minutes,
        specs=[snapshot.rebase(with_origin(job.spec, project, runner)) for job in group],
        images={job.spec.image: enroot_reference(job.image, job.spec.image_digest) for job in group if job.image},
        project=str(project),
        snapshot=str(snapshot.folder.root),
        sbatch=sbatch_options(runner, spec, minutes, site, host_bytes) if runner.executor == "slurm" else {},
    )


def _check_local(runner: Runner, spec: JobSpec) -> None:
    place = spec.origin or spec.key
    if runner.launcher == "pyxis":
        raise UserError(f"runner {runner.name}: pyxis is a part of Slurm. Use `launcher: enroot` on a local runner.")
    if spec.nodes > 1:
        raise UserError(
            f"{place}: the job takes {spec.nodes} nodes, but the local runner {runner.name} is one machine. Use a "
            "Slurm runner, or `multinode: false`."
        )
    if (devices := len(local_devices(runner))) < spec.gpus:
        limit = "CUDA_VISIBLE_DEVICES" if devices < runner.gpus_per_node else "its gpus-per-node"
        raise UserError(
            f"{place}: the job needs {spec.gpus} GPUs, but {limit} gives the local runner {runner.name} {devices}. "
            "Lower `gpus`, or use another runner."
        )


def _check_python(runner: Runner) -> None:
    if runner.python and not os.path.lexists(runner.python):
        raise UserError(f"runner {runner.name}: its `python`, {runner.python}, does not exist. Correct it.")
    is_stated = runner.uses_container or runner.arch != Runner.arch
    if is_stated and runner.arch != platform.machine() and not runner.python:
        raise UserError(
            f"runner {runner.name}: its nodes are {runner.arch}, where this machine's Python cannot run. Install "
            "Rollcall on one of them, in a folder that all see, and give that environment's Python as `python`."
        )


def _check_container(store: Store, project: Path, runner: Runner, specs: list[JobSpec]) -> None:
    distinct = {(spec.model, spec.setting("teacher")): spec for spec in specs}.values()
    models = {path for spec in distinct for path in model_paths(spec)}
    for path in (store.root, project, cache_folder(store, project, runner), hf_home(), *models):
        check_mountable(path)
    passed_variables(runner)
