"""Says how a job differs from an earlier one that was asked to do the same work."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rollcall.config.project import Project
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.reads import noted_reads
from rollcall.sweep.faults import faults_of
from rollcall.sweep.identity import Identity, request_of
from rollcall.sweep.outdated import Present, reason_text

_CODE = {"kit": "Rollcall's code", "overlay": "the overlay's lock"}
_GSPO_CLIPS = {"clip-low": (0.2, 3e-4), "clip-high": (0.28, 4e-4)}  # the defaults of 0.1, and those that followed


@dataclass
class Changes:
    """Lists how a job differs from an earlier one. Without any changes, the two differ by names at most."""

    code: list[str] = field(default_factory=list)  # these leave a result standing
    inputs: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    of_model: bool = False  # one of `inputs` is the model that training began with

    @property
    def outdating(self) -> bool:
        return bool(self.inputs or self.faults)

    @property
    def text(self) -> str | None:
        return reason_text(self.inputs, self.faults) or reason_text(self.code, [])


def works_of(spec: JobSpec) -> Iterator[str]:
    """Yields what the config that gave this job may ask for today. In 0.1, GSPO had the default clips of GRPO."""
    identity, settings = Identity.of(spec), spec.settings
    yield identity.work
    if not identity.version and spec.setting("algorithm") == "gspo":
        defaults = [name for name, (former, _) in _GSPO_CLIPS.items() if settings.get(name) == former]
        for names in (names for size in (1, 2) for names in itertools.combinations(defaults, size)):
            today = settings | {name: _GSPO_CLIPS[name][1] for name in names}
            yield Identity(request_of(spec.scenario, spec.precision, spec.framework, today), {}, {}, {}, {}).work


class Comparer:
    """Compares jobs with earlier ones.

    With `updating`, a revision that the earlier job did not know counts as changed.
    """

    def __init__(self, project: Project, updating: bool) -> None:
        self._present, self._runners, self._updating = Present(project.root), project.runners, updating
        self._keys = {entry.key for entry in project.entries}
        self._scenarios = {(entry.key, each.kind, each.name) for entry in project.entries for each in entry.scenarios}

    def has_entry(self, key: str) -> bool:
        return key in self._keys

    def changes(self, spec: JobSpec, folder: RunFolder, new: Identity) -> Changes | None:
        """Says how the earlier job `spec` differs, or returns None if it has another entry, model or data set."""
        old = Identity.of(spec)
        if not self._is_same_place(old, new) or old.inputs.keys() - {"image"} != new.inputs.keys() - {"image"}:
            return None
        found = Changes([text for part, text in _CODE.items() if old.code.get(part) != new.code.get(part)])
        found.code += ["the runner's name"] if old.names["runner"] != new.names["runner"] else []
        for place in old.inputs.keys() & new.inputs.keys():
            name, differs = new.names[place], self._differs(place, old, new)
            if old.names.get(place) != name and differs is not False:
                return None
            if differs or (differs is None and self._updating):
                what = f"the digest of {name}" if place == "image" else name
                what = f"the revision of {name}" if len(new.inputs[place] or "") == 40 else what
                (found.code if place == "image" else found.inputs).append(what)
                found.of_model |= place == "model"
        read = {*old.files, *(name for name, _ in noted_reads(folder))} if old.files else new.files
        found.inputs += [*self._present.changed_files(spec, old, folder), *(new.files.keys() - read)]
        found.inputs += ["the default of `clip-low` or `clip-high`"] if old.work != new.work else []
        return Changes(sorted(found.code), sorted(set(found.inputs)), faults_of(spec, folder), found.of_model)

    def between(self, spec: JobSpec, folder: RunFolder, new: Identity) -> Changes:
        """Names all that differs outside the settings, even where the earlier job is other work."""
        old = Identity.of(spec)
        code = [text for part, text in _CODE.items() if old.code.get(part) != new.code.get(part)]
        places = [place for place in old.inputs | new.inputs if self._is_other_input(place, old, new)]
        files = sorted(name for name in old.files.keys() & new.files.keys() if old.files[name] != new.files[name])
        return Changes(code, [*places, *files], faults_of(spec, folder), "model" in places)

    def _is_other_input(self, place: str, old: Identity, new: Identity) -> bool:
        differs = self._differs(place, old, new) if place in old.inputs and place in new.inputs else True
        return old.names.get(place) != new.names.get(place) if differs is None else differs

    def _is_same_place(self, old: Identity, new: Identity) -> bool:
        """Says whether two jobs have the same entry, scenario and runner.

        A name that the project has lost counts as renamed.
        """
        key, name, runner = (old.names[part] for part in ("key", "name", "runner"))
        scenario = (new.names["key"], new.request["scenario"], name)
        return (
            (key == new.names["key"] or key not in self._keys)
            and (name == new.names["name"] or scenario not in self._scenarios)
            and (runner == new.names["runner"] or runner not in self._runners)
        )

    def _differs(self, place: str, old: Identity, new: Identity) -> bool | None:
        """Says whether an input differs.

        Returns None if a side is unknown, as a revision is after an offline submission.
        """
        then, now = old.inputs[place], new.inputs[place]
        if not old.version and now and len(now) == 64:
            with contextlib.suppress(OSError):
                now = self._present.fingerprint(place, new.names[place], old.version)
        return then != now if then and now else None
