"""Finds how many more jobs Slurm would take from this user. Each task of an array counts against a submit limit."""

from __future__ import annotations

import bisect

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site
from rollcall.cluster.state.batch import Batch
from rollcall.cluster.submit import executors


def room_for(count: int, batch: Batch, site: Site) -> int:
    """Returns how many of `count` jobs like the batch's fit into the queue now.

    The site's limit may be the user's, the account's, a QOS's or the partition's, so Slurm itself is asked to judge.
    """

    def is_too_many(jobs: int) -> bool:
        refusal = executors.trial(batch.sbatch | {"time": batch.minutes, "array": f"0-{jobs - 1}"})
        return refusal is not None and slurm.is_over_limit(refusal)

    if batch.runner.executor != "slurm":
        return count
    if limit := batch.runner.max_submit:
        count = min(count, max(0, limit - len(slurm.own_jobs())))
    if not (count and site.enforces_limits):
        return count
    count = min(count, site.array_size)  # no larger array can be tried
    return bisect.bisect_left(range(1, count), True, key=is_too_many) if is_too_many(count) else count


def all_fit(batches: list[Batch], site: Site, with_feeder: bool = False) -> bool:
    """Returns whether there is room for all of the batches at once, with the jobs that import and judge for them."""
    batches = [batch for batch in batches if batch.runner.executor == "slurm"]
    count = sum(len(batch.specs) + bool(batch.after) + bool(batch.runner.import_partition) for batch in batches)
    count += with_feeder
    return all(room_for(count, batch, site) == count for batch in {each.runner: each for each in batches}.values())
