"""Says whether a job's result still stands: its inputs are as it read them, and no corrected fault touched it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from rollcall.fit.data_files import shards_of
from rollcall.registry.resolved import HubRepo, Resolved
from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall.spec.fingerprints import file_hash, fingerprint, former_fingerprint, stamp_of, unread_bytes
from rollcall.spec.reads import content_of, noted_reads
from rollcall.sweep import code
from rollcall.sweep.faults import faults_of
from rollcall.sweep.identity import Identity
from rollcall.sweep.inputs import QUICK_BYTES
from rollcall.sweep.sources import local_path

_COMMIT_LENGTH = 40
_MODELS = ("model", "teacher")  # the places of inputs that are models


class Present:
    """Reads a project's inputs as they are now. One that is gone says nothing against a result."""

    def __init__(self, root: Path, across_code: bool = False) -> None:
        """Opens the project at `root`.

        With `across_code`, an edit of the modules that a job's id covers does not count.
        """
        self.root, self._across_code = root, across_code
        self._revisions = Resolved(root, {}).revisions
        self._content = functools.cache(lambda name: content_of(root, name))
        self._stamp = functools.cache(lambda name: stamp_of(local_path(root, name)))
        self._modules = functools.cache(lambda names: code.hash_files({name: root / name for name in names}))
        self.fingerprint = functools.cache(self._fingerprint)

    def changes(self, spec: JobSpec, folder: RunFolder) -> list[str]:
        identity = Identity.of(spec)
        return [*self._changed_inputs(spec, identity), *self.changed_files(spec, identity, folder)]

    def changed_files(self, spec: JobSpec, identity: Identity, folder: RunFolder) -> list[str]:
        """Lists the changed files of the reward and the environment, and of those that they read."""
        if not identity.version:
            modules = tuple(name for name in spec.provenance.get("files", ()) if name.endswith(".py"))
            with contextlib.suppress(OSError):
                if (
                    spec.scenario in ("rl", "replay")
                    and modules
                    and self._modules(modules) != spec.provenance["reward"]
                ):
                    return [" or ".join(modules)]
        known = {*identity.files.items(), *noted_reads(folder)} if identity.files else ()
        edited = {name for name, then in known if self._content(name) not in (None, then)}
        return sorted(edited - {name for name in identity.files if self._across_code and name.endswith(".py")})

    def _changed_inputs(self, spec: JobSpec, identity: Identity) -> Iterator[str]:
        stamps = {item["stamp"] for item in spec.provenance.get("uncopied", ())} - {None}
        for place, then in identity.inputs.items():
            if not (then and (name := identity.names.get(place))) or place == "image":
                continue
            if len(then) == _COMMIT_LENGTH:
                now = self._revisions.get(str(HubRepo("model" if _is_model(place) else "dataset", name)), then)
                if now != then and not (place == "model" and spec.setting("model-revision")):
                    yield f"the revision of {name}"
                continue
            with contextlib.suppress(OSError):
                if _is_model(place) and self._stamp(name) in stamps:
                    continue
                if (found := self.fingerprint(place, name, identity.version)) != then:
                    yield name if found else f"{name} (its files' dates at least; `submit` reads them)"

    def _fingerprint(self, place: str, name: str, version: int) -> str | None:
        """Hashes an input as a job of this version did, or returns None where that would take too long."""
        path = local_path(self.root, name)
        if not version:
            return former_fingerprint(path)
        if not _is_model(place) and (shards := shards_of(path)):
            return shards.fingerprint() or file_hash(path)  # which raises, as for any input that is gone
        return None if path.is_dir() and unread_bytes(path) > QUICK_BYTES else fingerprint(path)


def _is_model(place: str) -> bool:
    """Says whether an input's place, such as `teacher` or an earlier stage's `from teacher NAME`, is a model's."""
    return place.removeprefix("from ").partition(" ")[0] in _MODELS


def why_outdated(spec: JobSpec, folder: RunFolder, project: Path | Present | None) -> str | None:
    """Says why a job's result no longer stands, or returns None. Without a project, only corrected faults are known."""
    present = Present(project) if isinstance(project, Path) else project
    try:
        return reason_text(present.changes(spec, folder) if present else [], faults_of(spec, folder))
    except UserError as error:  # one job's file must not stop a command for all
        return f"what it ran on is unknown ({error})"
    except (TypeError, LookupError, AttributeError, ValueError) as error:
        return f"its spec.json is damaged, and does not tell what it ran on ({error!r})"


def reason_text(changed: list[str], faults: list[str]) -> str | None:
    reasons = [f"{', '.join(changed)} {'have' if len(changed) > 1 else 'has'} changed"] if changed else []
    return "; ".join([*reasons, *(f"{fault} (since corrected)" for fault in faults)]) or None
