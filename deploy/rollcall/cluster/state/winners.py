"""Picks the job whose model a `from: SCENARIO` means, from the verdict that let the waiting batch start."""

from __future__ import annotations

from rollcall.cluster.host.tails import steps_done
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.inheritance import stored_lineage
from rollcall.spec import JobSpec, UserError
from rollcall.spec.lineage import Link
from rollcall.sweep.stages import named_scenario


def winners_link(folder: BatchFolder, spec: JobSpec) -> Link | None:
    """Links to the winning arm's job that has this job's seed, so that seeds stay independent, or else to its best."""
    store = folder.store
    if not (name := named_scenario(spec.settings)) or stored_lineage(store.run(spec.id)):
        return None
    if not (jobs := (folder.verdict() or {}).get("jobs")):
        raise UserError(f"{folder.path}: nothing there says which job of {name} to begin with. Submit again.")
    parent = next((each for each in jobs if JobSpec.read(store.run(each).spec).rl.seed == spec.rl.seed), jobs[0])
    return Link("chained", parent, steps_done(store.run(parent).metrics))
