"""A submitted job's Hub models and data sets exist. Their revisions are resolved on the way."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.registry.answer import FOUND, MISSING, PRIVATE, UNREACHABLE
from rollcall.registry.resolved import HubRepo
from rollcall.spec.lookup import data_paths
from rollcall.spec.typos import did_you_mean
from rollcall.sweep.sources import hub_dataset, hub_model

if TYPE_CHECKING:
    from rollcall.registry.hub import HubAnswer

SEVERITY = BLOCKING
WHY = "A job that cannot fetch its model or data fails only after its wait in the queue."

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_NOUNS = {"model": ("model", "folder"), "dataset": ("data set", "file")}


def check(context: Context) -> Iterator[Problem]:
    places = _repositories(context) if context.submitting else {}
    named = [repo for repo in places if _NAME.fullmatch(repo.name)]
    answers = {}
    if named and context.may_ask_hub:
        from rollcall.registry.hub import look_up_all

        answers = look_up_all(named)
        context.resolved.hub_is_silent = all(answer.status == UNREACHABLE for answer in answers.values())
    for repo, place in places.items():
        answer, (noun, local) = answers.get(repo), _NOUNS[repo.kind]
        status = answer.status if answer else None if repo in named else MISSING
        newest = answer.detail if answer and status == FOUND else None
        if answer and newest:
            context.resolved.access[str(repo)] = "restricted" if answer.is_restricted else "public"
        kept = context.resolved.revisions.get(str(repo))
        # Without the Hub's word, what is in the cache is what a job can load.
        if revision := newest or repo.cached_revision():
            used = context.resolved.revisions[str(repo)] = kept if kept and not context.update_revisions else revision
            if newest and used != newest:
                context.resolved.moved.append(repo.name)
            elif used != revision and not repo.holds(used):
                yield _not_cached(repo, place, answer, used)
        elif status == MISSING:
            message = f"the {noun} `{repo.name}` does not exist: it is neither a {local} of the project nor on the Hub."
            yield Problem(
                place, message + _similar_cached_name(repo), "Correct the name. If it is private, set a valid HF_TOKEN."
            )
        elif status == PRIVATE:
            fix = "Check the name. If it is gated, accept its terms on the Hub and set HF_TOKEN for that account."
            yield Problem(place, f"the Hub refuses you the {noun} `{repo.name}` ({answers[repo].detail}).", fix)
        else:
            yield _not_cached(repo, place, answer, kept)


def _not_cached(repo: HubRepo, place: Place, answer: HubAnswer | None, revision: str | None) -> Problem:
    cause = f"the Hub is unreachable ({answer.detail})" if answer else "the Hub was not asked"
    at = f" at revision {revision[:12]}" if revision else ""
    message = f"the {_NOUNS[repo.kind][0]} `{repo.name}` is not in the local cache{at}, and {cause}."
    fix = "If the nodes have no internet, run `rollcall images import --with-inputs` with an HF_HOME that they see."
    return Problem(place, message + _similar_cached_name(repo), fix, severity=WARNING)


def _similar_cached_name(repo: HubRepo) -> str:
    folders = repo.cache_folder.parent.glob(f"{repo.kind}s--*")
    names = ["/".join(folder.name.split("--")[1:]) for folder in folders if folder != repo.cache_folder]
    return did_you_mean(repo.name, names)


def _repositories(context: Context) -> dict[HubRepo, Place]:
    root = context.project.root
    models = {entry.model: entry for entry in reversed(context.entries) if entry.model}
    data = {path: (p, setting) for p in reversed(context.points) for setting, path in data_paths(p.settings).items()}
    found = [(hub_model(root, name), entry.place_of("model")) for name, entry in models.items()]
    teachers = {name: point for point in reversed(context.points) if (name := point.setting("teacher"))}
    found += [(hub_model(root, name), point.place_of("teacher")) for name, point in teachers.items()]
    found += [(hub_dataset(root, path), point.place_of_data(setting)) for path, (point, setting) in data.items()]
    return {repo: place for repo, place in found if repo}
