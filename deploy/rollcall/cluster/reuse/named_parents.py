"""Finds the job that `from` names, and says whether a job can load its parent's checkpoint."""

from __future__ import annotations

import contextlib
import json

from rollcall.cluster.reuse.ancestors import Ancestor
from rollcall.cluster.state.inheritance import saved_steps, stored_lineage
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.outcomes import has_succeeded, read_attempt
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.spec import JobSpec, UserError
from rollcall.spec.lineage import Link, named_job
from rollcall.spec.lookup import planned_steps
from rollcall.spec.typos import did_you_mean
from rollcall.sweep import edits
from rollcall.sweep.changes import Comparer
from rollcall.sweep.identity import as_written
from rollcall.sweep.job import Job

_MOST_STEPS_SHOWN = 12


class NamedParents:
    def __init__(self, ledger: Ledger, comparer: Comparer) -> None:
        self._ledger, self._store, self._comparer = ledger, ledger.store, comparer
        self._specs = StoredSpecs(ledger)

    def of(self, job: Job) -> Ancestor | None:
        """Finds the parent that `from` names.

        Returns None if it names no job, or the job has its parent's files already.
        """
        named = named_job(job.spec.setting("from") or "")
        if not named or stored_lineage(self._store.run(job.id)):
            return None
        job_id, step = named
        if not (old := self._specs.get(job_id)):
            hint = did_you_mean(job_id, self._ledger.jobs) or " `rollcall status '*'` lists every job."
            raise UserError(f"{self._store.root} has no job {job_id} that you can read.{hint}")
        if not old.is_training or not old.rl.steps:
            raise UserError(f"{job_id} trains nothing. Name a job that does.")
        changes = self._comparer.between(old, self._store.run(job_id), job.identity)
        theirs, ours = (as_written(spec)["model"] for spec in (old, job.spec))
        # The checks judge the job's own `model`, and a checkpoint's steps are counted from it.
        if changes.of_model and theirs != ours:
            raise UserError(f"{job_id} began with the model {theirs}, not {ours}. Set `model` to that.")
        if step is None:
            return Ancestor(Link("chained", job_id, self._last_step(old, job)), old)
        if changes.of_model:
            raise UserError(f"{ours} has changed since {job_id} began with it. Restore it, or use `from: {job_id}`.")
        link = edits.link_to("branched", old, step, job.spec, changes)
        if why := self._why_not_a_branch(old, job, step) or why_unloadable(self._store, old, link):
            raise UserError(why)
        return Ancestor(link, old)

    def _last_step(self, old: JobSpec, job: Job) -> int | None:
        """Returns the step at which the parent ended, or None if the job is to wait for that end."""
        folder, info = self._store.run(old.id), self._ledger.jobs.get(old.id)
        if has_succeeded(folder, read_attempt(folder.root)) and folder.export.is_dir():
            return planned_steps(old.settings) or len(folder.read_metrics())
        if not (info and job_states(self._ledger, [info])[0].active):
            raise UserError(f"{old.id} has no trained model. {self._kept(old.id)}")
        if job.after or not job.runner or self._ledger.claims[old.id][0].executor != job.runner.executor:
            cause = "waits for its `after`" if job.after else "is in another queue"
            raise UserError(f"{old.id} has not ended, and this job {cause}. Submit it once {old.id} has succeeded.")
        return None

    def _why_not_a_branch(self, old: JobSpec, job: Job, step: int) -> str | None:
        if old.scenario != job.spec.scenario:
            cause = f"{old.id} is an `{old.scenario}` job, whose steps an `{job.spec.scenario}` job cannot go on with."
            return f"{cause} Use `from: {old.id}`, or give `model` the folder of `rollcall export --step {step}`."
        if step not in saved_steps(self._store.run(old.id)):
            return f"{old.id} has no checkpoint of step {step}. {self._kept(old.id)}"
        if old.precision != job.spec.precision:
            return f"{old.id} trained in {old.precision}, and a checkpoint keeps its precision. Use that one."
        if (steps := job.spec.setting("steps")) is not None and steps < step:
            fix = f"Set `steps` above {step} to train on, or to {step} to evaluate that step."
            return f"`steps` counts the parent's {step} steps too, and is only {steps}. {fix}"
        return None

    def _kept(self, job_id: str) -> str:
        if not (steps := sorted(saved_steps(self._store.run(job_id)))[-_MOST_STEPS_SHOWN:]):
            return f"It keeps no checkpoint; `rollcall status {job_id}` says how far it is."
        return f"The steps that it keeps are {', '.join(map(str, steps))}. Name one, as in `{job_id}@{steps[-1]}`."


def why_unloadable(store: Store, old: JobSpec, link: Link) -> str | None:
    if any(name.partition(".")[0] == "lora" for name in link.settings):
        lora = old.rl.lora
        trained = f"with `lora: {{rank: {lora.rank}, alpha: {lora.alpha:g}}}`" if lora else "without `lora`"
        return (
            f"{old.id} trained {trained}, and its checkpoints load only so. Keep that, or begin anew with its trained "
            f"model: `from: {old.id}`, once it has succeeded."
        )
    if not (moved := [name for name in edits.FIXED_IN_OLD_CHECKPOINTS if name in link.settings]):
        return None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the job itself tells of damage
        checkpoint = saved_steps(store.run(old.id))[link.step or 0]
        if json.loads((checkpoint / "progress.json").read_bytes())["version"] < 3:
            return (
                f"an earlier Rollcall saved step {link.step} of {old.id}, for one `{moved[0]}` only. Go on with "
                f"`{moved[0]}` as it was until the job has saved again, and change it then."
            )
    return None
