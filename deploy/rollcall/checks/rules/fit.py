"""The trainer can run each `rl` or `sft` job's model, precision and layout, within the runner's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollcall.checks.context import Context
from rollcall.checks.rules import topology
from rollcall.config.entry import Entry
from rollcall.config.problem import BLOCKING, WARNING, Place, Problem
from rollcall.fit.limits import Refusal, unsupported_model, unsupported_training
from rollcall.fit.serving_limits import unservable_model
from rollcall.fit.teacher import unsupported_teacher
from rollcall.spec.text import encoding_of
from rollcall.sweep.expand import Point
from rollcall.sweep.fit import Fit, model_config
from rollcall.sweep.select import shown
from rollcall.sweep.sources import hub_model, local_path

SEVERITY = BLOCKING
WHY = "Such a job is refused, or runs out of memory, only after its wait in the queue."


def check(context: Context) -> Iterator[Problem]:
    may_fetch = context.submitting and context.may_ask_hub
    config_of = functools.cache(lambda model: model_config(context.project.root, model, context.resolved, may_fetch))
    reported: set[object] = set()
    for entry in dict.fromkeys(point.entry for point in context.points):
        yield from _wrong_encoding(context, entry)
    for point in context.points:
        entry = point.entry
        if context.submitting and not point.scenario.is_training and point.row_place not in reported:
            for problem in _judge_served(point, config_of):
                reported.add(point.row_place)
                yield problem
        # A value that the schema refused would only be judged as its default here.
        if (
            not point.scenario.is_training
            or point.row_place in reported
            or point.scenario.doubts(point.row, point.settings)
        ):
            continue
        models = entry.model, point.setting("teacher")
        config, teacher = (config_of(name) if name else None for name in models)
        for name in filter(None, models):
            if config_of(name) is None and name not in reported and _deserves_a_warning(context, point, name):
                reported.add(name)
                yield _unknown_model(context, point, name)
        for problem in _judge(context, point, config, teacher):
            reported.add(point.row_place)  # one wrong value is in every job of its row
            yield problem


def _wrong_encoding(context: Context, entry: Entry) -> Iterator[Problem]:
    """Refuses a local model's config.json that is not plain UTF-8, since transformers and vLLM read nothing else."""
    if not entry.model or hub_model(context.project.root, entry.model):
        return
    try:
        with (local_path(context.project.root, entry.model) / "config.json").open("rb") as file:
            encoding = encoding_of(file.read(4))
    except (OSError, ValueError):
        return
    if encoding != "utf-8":
        cause = "begins with a byte-order mark" if encoding == "utf-8-sig" else f"is {encoding[:6].upper()}"
        message = f"model {entry.model}: its config.json {cause}, which transformers refuses."
        yield Problem(entry.place_of("model"), message, "Save it as UTF-8, without a byte-order mark.")


def _judge_served(point: Point, config_of: Callable[[str], Mapping[str, Any] | None]) -> Iterator[Problem]:
    model = point.entry.model
    if model and point.entry.framework == "vllm" and point.setting("tp") and not point.setting("script"):
        for refusal in unservable_model(config_of(model) or {}, point.scenario.kind, point.settings):
            cause, _, fix = refusal.partition(". ")
            yield Problem(point.row_place, f"model {model}: {cause}.", fix)


def _judge(
    context: Context, point: Point, config: Mapping[str, Any] | None, teacher: Mapping[str, Any] | None
) -> Iterator[Problem]:
    entry, settings = point.entry, point.rl
    if not (entry.precision and entry.framework):
        return
    refusals = list(unsupported_training(entry.framework, entry.precision, point.gpus, point.nodes, settings))
    misshapen = any(topology.training_problems(point))  # that rule then speaks of the layout
    refusals = [each for each in refusals if not (misshapen and each.setting in ("cp", "rollout-tp"))]
    yield from (Problem(_place(point, each), each.cause, each.fix) for each in refusals)
    if config is None or misshapen:
        return
    for each in unsupported_model(config, settings):
        refusals.append(each)
        yield Problem(_place(point, each), f"model {entry.model}: {each.cause}", each.fix)
    for each in unsupported_teacher(teacher, config, settings) if teacher and not refusals else ():
        refusals.append(each)
        yield Problem(_place(point, each), f"teacher {settings.teacher}: {each.cause}", each.fix)
    fit = Fit.of(config, context.project.runners.get(entry.runner), settings, entry.precision, teacher)
    if fit and not refusals and (shortfall := fit.shortfall()):
        yield Problem(point.row_place, f"the job cannot fit: {shortfall}.", _advice(fit, entry.multinode))


def _place(point: Point, refusal: Refusal) -> Place:
    match refusal.setting:
        case "model" | "precision" | "framework" as field:
            return point.entry.place_of(field)
        case setting:
            return point.place_of(setting)


def _advice(fit: Fit, multinode: bool) -> str:
    if (nearest := fit.nearest()) is None:
        return "No setting saves enough. Choose a smaller model, shorter sequences or a larger runner."
    needs_nodes = nearest.get("gpus", 0) > fit.runner.gpus_per_node and not multinode
    changes = [*nearest.items(), *[("multinode", True)] * needs_nodes]
    return f"It fits with {', '.join(f'`{name}: {shown(value)}`' for name, value in changes)}."


def _deserves_a_warning(context: Context, point: Point, model: str) -> bool:
    """Says whether to warn of an unknown model: not if the job is refused at once, or the `hub` rule reports it."""
    repo = hub_model(context.project.root, model)
    if context.submitting and repo and str(repo) not in context.resolved.revisions:
        return False
    runner = context.project.runners.get(point.entry.runner)
    return bool(point.gpus and runner and (runner.executor == "slurm" or runner.gpu_memory_gib))


def _unknown_model(context: Context, point: Point, model: str) -> Problem:
    on_hub = hub_model(context.project.root, model)
    fix = f"Run `hf download {model} config.json`; an online `submit` fetches it too."
    return Problem(
        point.entry.place_of("model") if model == point.entry.model else point.place_of("teacher"),
        f"the config.json of `{model}` is not at hand, so its architecture and memory are not checked.",
        fix if on_hub else "Give the folder of a Hugging Face checkpoint.",
        severity=WARNING,
    )
