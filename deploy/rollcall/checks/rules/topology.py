"""Each kind of parallelism fits the GPU count and divides it, and batches divide evenly."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, Problem
from rollcall.fit.serving_limits import server_ranks
from rollcall.spec.settings import SettingKey
from rollcall.sweep.expand import Point

SEVERITY = BLOCKING
WHY = "Such a layout is refused when the job starts, after its wait in the queue."
_DEGREES: tuple[SettingKey, ...] = ("tp", "pp", "cp", "ep")
_PRODUCTS: tuple[tuple[SettingKey, ...], ...] = (("tp", "pp", "cp"), ("ep", "pp"))
_BATCH_SIZES: tuple[SettingKey, ...] = ("prompts-per-step", "samples-per-prompt", "global-batch-size")


def check(context: Context) -> Iterator[Problem]:
    seen = set()
    for point in context.points:
        if point.scenario.is_training:
            problems = training_problems(point)
        elif point.scenario.kind == "replay":
            problems = _replay(point)
        elif point.setting("tp"):  # a multi-node row is laid out by its recipe, which is not ours to read
            problems = _serving(point)
        else:
            continue
        for problem in (*_node(point, context.project.gpus_per_node.get(point.entry.runner)), *problems):
            if problem.place not in seen:  # one wrong value is in every job of its row
                seen.add(problem.place)
                yield problem


def _node(point: Point, per_node: int | None) -> Iterator[Problem]:
    if per_node is None or point.gpus <= per_node:
        return
    setting: SettingKey = "gpus" if point.setting("gpus") else "tp"
    runner = point.entry.runner
    spans_nodes = point.scenario.is_training
    if not point.entry.multinode or not per_node:
        message = f"the job needs {point.gpus} GPU{'s' * (point.gpus > 1)}, but a node of `{runner}` has {per_node}."
        other = "set `multinode: true`" if per_node and spans_nodes else "correct the runner's `gpus-per-node`"
        fewer = f"Use at most {per_node}" if per_node else f"Remove `{setting}`, use a runner with GPUs"
        yield Problem(point.place_of(setting), message, f"{fewer}, or {other}.")
    elif point.gpus % per_node:
        message = f"{point.gpus} GPUs are no whole number of nodes of `{runner}`, which have {per_node} each."
        yield Problem(
            point.place_of(setting), message, f"Try `gpus: {point.nodes * per_node}`.", str(point.nodes * per_node)
        )


def _serving(point: Point) -> Iterator[Problem]:
    if point.setting("ep") == point.setting("dcp-size") == 1:  # most rows, which then need no typed view
        return
    ranks = server_ranks(point.serving)
    yield from _divides(point, "ep", ranks, f"the {ranks} {'GPUs' if point.gpus else 'processes'} of the server")
    yield from _divides(point, "dcp-size", point.serving.tp or 1, f"tp {point.serving.tp}")


def _replay(point: Point) -> Iterator[Problem]:
    engines, tp = point.replay.engines, point.replay.tp
    if point.gpus and (point.gpus % tp or engines * tp % point.gpus):
        message = f"{engines} engines of tp {tp} do not spread evenly over {point.gpus} GPUs."
        yield Problem(point.place_of("gpus"), message, f"Try `gpus: {engines * tp}`, or `gpus: {tp}` to share.")


def training_problems(point: Point) -> Iterator[Problem]:
    settings, everyone = point.rl, point.gpus or point.rl.cpu_ranks
    gpus = f"the job's {everyone} GPU{'s' * (everyone > 1)}"
    gpus = engines = gpus if point.gpus else f"cpu-ranks {everyone}, in a job without GPUs"
    ranks = everyone - (dedicated := settings.rollout_gpus)
    if ranks < 1:
        message = f"rollout-gpus {dedicated} leaves the trainer none of {gpus}."
        yield Problem(point.place_of("rollout-gpus"), message, "`gpus` counts both. Raise it, or lower this.")
        return
    if dedicated:
        gpus, engines = f"the {ranks} that rollout-gpus leaves of {gpus}", f"rollout-gpus {dedicated}"
    alone = [problem for name in _DEGREES for problem in _divides(point, name, ranks, gpus)]
    alone += _divides(point, "rollout-tp", dedicated or ranks, engines) if point.setting("rollout-tp") else []
    yield from alone
    for names in () if alone else _PRODUCTS:
        if ranks % (product := math.prod(map(point.setting, names))):
            sum_shown = " × ".join(f"{name} {point.setting(name)}" for name in names)
            enough = math.lcm(ranks, product) + dedicated
            fix = f"Lower one of them, or try `{'gpus' if point.gpus else 'cpu-ranks'}: {enough}`."
            yield Problem(point.row_place, f"{sum_shown} = {product} does not divide {gpus}.", fix)
    if not point.scenario.doubts(point.row, _BATCH_SIZES):
        yield from _batches(point, ranks)


def _batches(point: Point, ranks: int) -> Iterator[Problem]:
    settings = point.rl
    prompts, samples, batch = settings.prompts_per_step, settings.samples_per_prompt, settings.global_batch_size
    rollout = f"a rollout's {prompts} prompts × {samples} samples = {prompts * samples}"
    yield from _divides(point, "global-batch-size", prompts * samples, rollout)
    replicas, remainder = divmod(ranks, settings.tp * settings.pp * settings.cp)
    if not remainder and batch % replicas:
        message = f"a global batch of {batch} samples does not divide among {replicas} data-parallel ranks."
        fix = f"Make `global-batch-size`, and prompts × samples, multiples of {replicas}."
        fix = f"Make `prompts-per-step` a multiple of {replicas}." if point.scenario.kind == "sft" else fix
        yield Problem(point.place_of("global-batch-size"), message, fix)


def _divides(point: Point, name: SettingKey, whole: int, what: str) -> Iterator[Problem]:
    value = point.setting(name)
    if whole % value:
        small = [size for size in range(1, min(math.isqrt(whole), 4096) + 1) if whole % size == 0]
        best = max(size for size in (*small, *(whole // size for size in small)) if size <= value)
        message = f"{name} {value} {'is more than' if value > whole else 'does not divide'} {what}."
        place = point.place_of(name)
        yield Problem(place, message, f"Try `{name}: {best}`.", None if place == point.row_place else str(best))
