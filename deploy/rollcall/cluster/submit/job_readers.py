"""Works out who may read a job's folders: those who can read its config, runners, data, reward and model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

from rollcall.config.paths import CONFIG_DIRS, further_runners
from rollcall.config.team import team_of
from rollcall.fit.data_files import data_files
from rollcall.registry.resolved import HubRepo, Resolved
from rollcall.spec import JobSpec
from rollcall.spec.fingerprints import files_of
from rollcall.spec.lookup import data_paths
from rollcall.sweep.code import reward_files
from rollcall.sweep.job import Job
from rollcall.sweep.readers import EVERYONE, OWNER, Readers, narrowest, readers_of
from rollcall.sweep.sources import hub_dataset, hub_model, local_path, template_file, user_code
from rollcall.sweep.stages import INHERITED


def config_of(spec: JobSpec) -> str:
    return spec.origin.rpartition(":")[0]


class JobReaders:
    """Looks at each input once, however many jobs use it."""

    def __init__(self, runs: Path, resolved: Resolved) -> None:
        self._runs, self._project, self._resolved = runs, resolved.root, resolved
        self._runners = [str(path) for name in CONFIG_DIRS for path in self._project.glob(f"{name}/runners.y*ml")]
        self._runners += filter(None, [further_runners()])
        self._of_file = functools.cache(self._file_readers)
        self._of_model = functools.cache(self._model_readers)
        self._of_data = functools.cache(self._data_readers)

    def new(self, job: Job) -> Job:
        limits = [*map(self._of_file, [*job.files, *job.identity.files])]
        for place, name in job.identity.names.items():
            if place.startswith(INHERITED):
                limits.append(self._of_model(name) if place.startswith(f"{INHERITED}teacher") else self._of_data(name))
        return dataclasses.replace(job, spec=self._recorded(job.spec, limits))

    def stored(self, spec: JobSpec) -> JobSpec:
        """Returns a stored job with its readers, which release 0.1 did not record."""
        if "readers" in spec.provenance:
            return spec
        modules = [file for name in user_code(spec.settings) for file in reward_files(self._project, name)]
        return self._recorded(spec, map(self._of_file, modules))

    def _recorded(self, spec: JobSpec, further: Iterable[Readers]) -> JobSpec:
        limits = [
            *map(self._of_file, filter(None, [config_of(spec), template_file(spec.settings), *self._runners])),
            *map(self._of_model, filter(None, [spec.model, spec.setting("teacher")])),
            *map(self._of_data, data_paths(spec.settings).values()),
            *further,
            spec.provenance.get("readers"),  # those of its parent
        ]
        return dataclasses.replace(spec, provenance=spec.provenance | {"readers": narrowest(limits)})

    def _file_readers(self, name: str) -> Readers:
        path = local_path(self._project, name)
        return readers_of([path, *files_of(path)], beside=self._runs)

    def _model_readers(self, name: str) -> Readers:
        return self._hub_readers(repo) if (repo := hub_model(self._project, name)) else self._of_file(name)

    def _data_readers(self, name: str) -> Readers:
        if repo := hub_dataset(self._project, name):
            return self._hub_readers(repo)
        return narrowest([self._of_file(name), readers_of(data_files(local_path(self._project, name)), self._runs)])

    def _hub_readers(self, repo: HubRepo) -> Readers:
        """Says who may read what comes from a Hub repository.

        The Hub's accounts are not the site's, so a repository not known to be public is for the team at most.
        """
        if self._resolved.access.get(str(repo)) == "public":
            return EVERYONE
        return OWNER if (team := team_of(self._runs)) is None else team
