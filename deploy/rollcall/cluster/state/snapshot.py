"""A snapshot copies all that a job runs at submission. It is named by its content, so later edits cannot reach it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from rollcall.cluster.host.copies import create_folder, link_or_copy
from rollcall.cluster.state import kit
from rollcall.cluster.state.model_files import model_folder, teacher_folder
from rollcall.cluster.state.store import Store
from rollcall.config.paths import kit_dir
from rollcall.config.runner import Runner
from rollcall.config.team import make_shared
from rollcall.fit.data_files import shards_of
from rollcall.spec import JobSpec, UserError, staged
from rollcall.spec.fingerprints import file_hash
from rollcall.spec.lookup import with_data_sources
from rollcall.spec.manifest import file_entry
from rollcall.spec.releases import DEFAULT_OVERLAY, OVERLAYS, release_of_image
from rollcall.sweep.readers import EVERYONE, OWNER, Readers, make_folder, narrowest, readers_of, restrict, within_umask
from rollcall.sweep.sources import local_path, template_file


class SnapshotFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.code = root / "code"
        self.project = root / "project"

    def overlay_lock(self, image: str) -> Path:
        """Returns the snapshot's overlay lock for an image."""
        lock = self.root / release_of_image(image).overlay
        # A snapshot of release 0.1 has one lock for all images.
        return lock if lock.exists() else self.root / DEFAULT_OVERLAY

    def launcher(self, runner: Runner) -> Path:
        return self._script(runner.launcher)

    def setup(self, runner: Runner) -> Path | None:
        return self._script(runner.setup) if runner.setup else None

    def sweep_end(self, runner: Runner) -> Path:
        return self._script(runner.on_sweep_end or "")

    def _script(self, name: str) -> Path:
        return self.root / "launchers" / f"{_sha256_of_text(name)[:8]}-{Path(name).name}"


class Snapshot:
    """Copies the code, and the data and reward files in `inputs`.

    It links the rest of the project, for rewards to read. Only those who can read every input can enter it.
    """

    def __init__(
        self, store: Store, project: Path, runners: Iterable[Runner], inputs: Iterable[Path], data: Iterable[str] = ()
    ) -> None:
        """Lists the files to copy.

        Each folder or glob in `data` gets a folder of its own, which no later file can join.
        """
        self._store = store
        self._project = project
        self._models: dict[str, Path | None] = {}
        self._data_paths: dict[str, str] = {}
        layout = SnapshotFolder(Path())
        self._sources = {
            layout.code / name / file.relative_to(folder): file
            for name, folder in kit.packages().items()
            for file in folder.rglob("*")
            if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
        }
        for runner in runners:
            if (copy := layout.setup(runner)) and (script := kit.setup_script(project, runner)):
                self._sources[copy] = script
            if script := kit.sweep_end_script(project, runner):
                self._sources[layout.sweep_end(runner)] = script
            if runner.uses_container:
                self._sources[layout.launcher(runner)] = kit.launcher_script(project, runner)
                self._sources |= {layout.root / name: kit.overlay_lock(project, name) for name in OVERLAYS}
        self._places = {file: self._place(file) for file in map(_normal, inputs)}
        self._sources.update((place, file) for file, place in self._places.items())
        self._shard_places = {path: place for path in data if (place := self._add_shards(path))}
        self._digests = {place: file_hash(source) for place, source in self._sources.items()}
        self._links = self._rest_of_project(layout.project)
        content = [sorted((str(k), str(v)) for k, v in part.items()) for part in (self._digests, self._links)]
        # What came with Rollcall is public, wherever it is installed.
        own = [path for place, path in self._sources.items() if not place.is_relative_to(layout.code)]
        own = [path for path in own if path in self._places or not _is_shipped(path, project)]
        self._readers = {source: within_umask(readers_of([source], beside=store.root), store.root) for source in own}
        self._public = within_umask(EVERYONE, store.root)
        self._admitted = narrowest([self._public, *self._readers.values()])
        name = _sha256_of_text(json.dumps([content, _readers_name(self._admitted)]))[:16]
        self.folder = SnapshotFolder(store.snapshots / name)

    def rebase(self, spec: JobSpec) -> JobSpec:
        """Returns the spec with its paths in the snapshot. A model is too large to copy, and stays in place."""
        settings = with_data_sources(spec.settings, lambda _, data: data | {"path": self._copy_of(data["path"])})
        if template := template_file(settings):
            settings = settings | {"chat-template": self._copy_of(template)}
        if teacher := teacher_folder(spec):
            settings = settings | {"teacher": str(teacher)}
        if spec.model not in self._models:
            self._models[spec.model] = model_folder(spec)
        model = str(self._models[spec.model] or spec.model)
        return dataclasses.replace(spec, project_dir=str(self.folder.project), model=model, settings=settings)

    def take(self) -> None:
        create_folder(self.folder.root, self._write)

    def _write(self, root: Path) -> None:
        make_folder(root, self._admitted)
        make_shared(SnapshotFolder(root).project)
        for place, source in self._sources.items():
            make_shared((root / place).parent)
            link_or_copy(self._stored(source, self._digests[place]), root / place)
        for place, target in self._links.items():
            (root / place).symlink_to(target)

    def _copy_of(self, path: str) -> str:
        if path in self._shard_places:
            return str(self.folder.root / self._shard_places[path])
        if path not in self._data_paths:
            place = self._places.get(_normal(self._project / Path(path).expanduser()))
            self._data_paths[path] = str(self.folder.root / place) if place and place != Path("project", path) else path
        return self._data_paths[path]

    def _add_shards(self, path: str) -> Path | None:
        if not (shards := shards_of(local_path(self._project, path))):
            return None
        name = shards.folder.name if shards.folder != self._project and shards.folder.name != ".." else "data"
        folder = Path("data", _sha256_of_text(path)[:8], name)
        self._sources.update((folder / each, shards.folder / each) for each in shards.names)
        return folder / shards.pattern

    def _stored(self, source: Path, digest: str) -> Path:
        """Stores a file by its hash. Snapshots share equal files, so a large data file is kept once."""
        readers = self._readers.get(source, self._public)
        stored = self._store.files / _readers_name(readers) / digest
        if not stored.exists():
            make_folder(stored.parent, readers)
            with staged(stored) as partial:
                shutil.copyfile(source, partial)
                if file_entry(partial)["sha256"] != digest:
                    raise UserError(f"{source} changed while it was being submitted. Submit again.")
                partial.chmod(partial.stat().st_mode & 0o444)
                restrict(partial, readers)
        return stored

    def _place(self, file: Path) -> Path:
        if file.is_relative_to(self._project):
            return "project" / file.relative_to(self._project)
        return Path("outside", _sha256_of_text(str(file))[:8], file.name)

    def _rest_of_project(self, top: Path) -> dict[Path, Path]:
        folders = {top} | {up for place in self._places.values() for up in place.parents if up.is_relative_to(top)}
        return {
            folder / entry.name: entry
            for folder in folders
            for entry in (self._project / folder.relative_to(top)).iterdir()
            if folder / entry.name not in folders
            and folder / entry.name not in self._sources
            and not entry.name.startswith((".", "__pycache__"))
            and not self._store.root.is_relative_to(entry.resolve())
        }


def _is_shipped(path: Path, project: Path) -> bool:
    return path.is_relative_to(kit_dir()) and not path.is_relative_to(project)


def _readers_name(readers: Readers) -> str:
    """Names a set of readers, so that copies with different permissions are kept apart."""
    return {EVERYONE: "", OWNER: f"user-{os.getuid()}"}.get(str(readers), f"group-{readers}")


def _normal(path: Path) -> Path:
    return path.parent.resolve() / path.name if ".." in path.parts else path


def _sha256_of_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
