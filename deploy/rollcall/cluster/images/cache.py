"""Lists and prunes the imported images and overlays in a project's cache folders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from rollcall.cluster.host.once import remove
from rollcall.cluster.host.records import names_in, read_record
from rollcall.cluster.images.container import Container, cache_folder, enroot_reference, needs_overlay
from rollcall.cluster.images.needs import needed_items
from rollcall.cluster.state import kit
from rollcall.cluster.state.store import Store
from rollcall.config.project import Project
from rollcall.spec.releases import release_of_image
from rollcall.sweep.job import Job


class Cached(NamedTuple):
    kind: str  # image or overlay
    path: Path
    image: str
    arch: str
    bytes: int
    used: bool


def containers_of(project: Path, jobs: list[Job]) -> list[Container]:
    """Returns one container for each digest, architecture and cache folder that the jobs use."""
    store = Store.of_project(project)
    wanted = {(job.image, job.spec.image_digest, job.runner) for job in jobs}
    containers = [
        Container(
            enroot_reference(image, digest),
            runner,
            kit.launcher_script(project, runner),
            kit.overlay_lock(project, release_of_image(str(image)).overlay),
            cache_folder(store, project, runner),
            needs_overlay(job.spec for job in jobs if job.spec.image_digest == digest),
        )
        for image, digest, runner in wanted
        if image and digest and runner
    ]
    return list({each.squash_file: each for each in sorted(containers, key=lambda each: each.runner.name)}.values())


def cache_folders(project: Project) -> list[Path]:
    store = Store.of_project(project.root)
    return sorted({store.cache, *(cache_folder(store, project.root, runner) for runner in project.runners.values())})


def cached(project: Project, planned: list[Job]) -> list[Cached]:
    """Lists the caches' items. One is in use if today's configs, or any project's pending or running job, need it."""
    used = {path for each in containers_of(project.root, planned) for path in (each.squash_file, each.overlay)}
    needed = needed_items(cache_folders(project), Store.of_project(project.root))
    found = []
    for cache in cache_folders(project):
        images = [("image", path, path.stem) for path in sorted((cache / "images").glob("[!.]*.s[qi]*"))]
        overlays = [cache / "overlays" / name for name in sorted(names_in(cache / "overlays"))]
        for kind, path, name in [*images, *(("overlay", path, path.name.rpartition("-")[0]) for path in overlays)]:
            image = (read_record(cache / "images" / f"{name}.json") or {}).get("image", name)
            found.append(
                Cached(kind, path, image, name.rpartition("-")[2], _size(path), path in used or path.name in needed)
            )
    return found


def prune(item: Cached) -> None:
    # Renamed first: a job must never find half an overlay.
    doomed = item.path.with_name(f".{item.path.name}.{os.urandom(4).hex()}.partial")
    item.path.rename(doomed)
    remove(doomed)
    if item.kind == "image":
        remove(item.path.with_suffix(".json"))
        for home in (item.path.parents[1] / "homes").glob(f"{item.path.stem}*"):
            remove(home)


def _size(path: Path) -> int:
    return sum(file.lstat().st_size for file in path.rglob("*")) if path.is_dir() else path.stat().st_size
