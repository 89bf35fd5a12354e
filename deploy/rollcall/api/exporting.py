"""Gives a job's model at a step that it keeps, as a folder that transformers and vLLM load."""

from __future__ import annotations

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from rollcall.api.dialogue import Dialogue
from rollcall.api.phrases import step_list
from rollcall.cluster.host.records import Damaged, Record, names_in, read_record, replace_record
from rollcall.cluster.state.inheritance import saved_steps
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.outcomes import has_succeeded, read_attempt, read_result
from rollcall.cluster.state.states import job_states
from rollcall.cluster.state.store import Store
from rollcall.cluster.state.stored_specs import StoredSpecs
from rollcall.cluster.submit.preflight import run_program
from rollcall.cluster.submit.relocation import relocated
from rollcall.config.team import make_shared
from rollcall.evidence.objects import read_object
from rollcall.spec import JobSpec, RunFolder, UserError, staged
from rollcall.spec.eval_sets import Measure, loss_metric
from rollcall.spec.kept_steps import best_step, held_out_score
from rollcall.spec.manifest import MANIFEST_VERSION, file_entry, listed
from rollcall.sweep.readers import make_folder, readers_of

ORIGIN_FILE = "rollcall.json"  # in an export, it says which job and step that is


@dataclass(frozen=True)
class Export:
    job: str
    step: int
    eval_reward: float | None  # the held-out reward at that step, if it was evaluated
    path: Path
    is_new: bool  # False where the model was there already
    notes: list[str]
    eval_loss: float | None = None  # an `sft` job has this in place of the reward


def export_job(
    root: Path, ledger: Ledger, job: JobInfo, step: int | str, output: Path | None, model: Path | None, talk: Dialogue
) -> Export:
    """Exports a job's model at one step.

    `step` is a number, "best" or "last". `model` is the one that the job began with, if that has moved.
    """
    folder, spec = ledger.store.run(job.id), _spec(root, ledger, job)
    final, saved, rows = final_step(folder), saved_steps(folder), folder.read_metrics()
    kept = sorted({*saved, *filter(None, [final])})
    if not kept:
        raise UserError(_why_none(ledger, job, spec))
    number, notes = _chosen(job.id, step, kept, rows), []
    row = next((each for each in rows if each["step"] + 1 == number), {})
    reward, loss = row.get(Measure().metric()), row.get(loss_metric())
    before = held_out_score(rows[0], "eval_initial") if rows else None
    if step == "best" and before is not None and before > (held_out_score(row) or 0):
        how, figure = ("scored higher", before) if loss is None else ("had a lower held-out loss", -before)
        notes.append(f"The model {how} before training: {figure:.3f}.")
    if number == final and not output:
        return Export(job.id, number, reward, folder.export, False, notes, loss)

    target = output.expanduser().resolve() if output else default_place(ledger.store, job.id, number)
    origin = {"job": job.id, "step": number, "source": _source_hash(folder, saved.get(number))}
    if is_new := not _holds(target, origin):
        _check_target(target, folder)
        make_shared(target.parent)
        source = folder.export if number == final else saved[number]
        talk.tell(f"Exporting step {number} of {job.id}.")
        with staged(target) as partial:
            make_folder(partial, readers_of([source], beside=target))
            if number == final:
                _copy_final(folder, partial)
            else:
                notes += _convert(spec, folder, source, partial, model, [each for each in kept if each != number], talk)
            replace_record(partial / ORIGIN_FILE, origin)
    return Export(job.id, number, reward, target, is_new, notes, loss)


def default_place(store: Store, job_id: str, step: int) -> Path:
    return store.exports / f"{job_id}-step-{step}"


def is_exported(store: Store, job_id: str, step: int, checkpoint: Path) -> bool:
    origin = {"job": job_id, "step": step, "source": _source_hash(store.run(job_id), checkpoint)}
    return _holds(default_place(store, job_id, step), origin)


def final_step(folder: RunFolder) -> int | None:
    """Returns the steps of the model that the job has exported itself, if it has."""
    attempt = read_attempt(folder.root)
    if not (has_succeeded(folder, attempt) and any(folder.export.glob("*.safetensors"))):
        return None
    steps = result.summary.get("steps") if (result := read_result(folder.root, attempt)) else None
    return steps if isinstance(steps, int) else None


def _spec(root: Path, ledger: Ledger, job: JobInfo) -> JobSpec:
    """Gives the spec with today's paths, where the project or its runs have moved."""
    if not (spec := StoredSpecs(ledger).get(job.id)):
        raise UserError(f"{ledger.store.run(job.id).spec} cannot be read. The job is private, or its folder damaged.")
    if not spec.is_training or not spec.rl.steps:
        raise UserError(f"{job.id} trains nothing, so it has no model to export. Name a job that trains.")
    if job.id in ledger.claims and not (Path(spec.project_dir).is_dir() and Path(spec.model).exists()):
        with contextlib.suppress(UserError, OSError):
            return relocated(ledger.claims[job.id][0].folder.read().only({job.id}), ledger.store, root).specs[0]
    return spec


def _chosen(job_id: str, step: int | str, kept: list[int], rows: list[Record]) -> int:
    keeps = f"It keeps {step_list(kept)}."
    if step == "last":
        return kept[-1]
    if step != "best":
        if not (str(step).isdecimal() and len(str(step)) < 11):
            raise UserError(f"{step!r} is no step. Give a number from 1 on, best or last.")
        if int(step) not in kept:
            raise UserError(f"{job_id} has no checkpoint of step {step}. {keeps}")
        return int(step)
    if (best := best_step(rows)) is None:
        raise UserError(f"{job_id} has no evaluation after a step, so none is the best. {keeps} Name one with --step.")
    if best not in kept:
        other = best_step(row for row in rows if row["step"] + 1 in kept)
        advice = f"The best of those is --step {other}." if other else "None of those was evaluated."
        raise UserError(f"{job_id} evaluated best at step {best}, of which it has no checkpoint. {keeps} {advice}")
    return best


def _why_none(ledger: Ledger, job: JobInfo, spec: JobSpec) -> str:
    state = job_states(ledger, [job])[0]
    fact = f"{job.id} has no checkpoint and no trained model: it is {state.state}."
    if state.active and spec.rl.save_interval:
        return f"{fact} It saves every {spec.rl.save_interval} steps, and on `rollcall cancel {job.id}`."
    return f"{fact} With `save-interval: 0`, a model comes only at the end." if state.active else fact


def _source_hash(folder: RunFolder, checkpoint: Path | None) -> str | None:
    """Tells this step's weights from those of a job that was run again from the start."""
    return file_entry((checkpoint / "progress.json" if checkpoint else folder.result).resolve()).get("sha256")


def _holds(target: Path, origin: Record) -> bool:
    with contextlib.suppress(Damaged):
        return read_record(target / ORIGIN_FILE) == origin and any(target.glob("*.safetensors"))
    return False


def _check_target(target: Path, folder: RunFolder) -> None:
    if target.is_relative_to(folder.root.resolve()):
        raise UserError(f"{target} is in the job's own folder, which `verify` would then fail. Give -o another.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists, and is not this step's export. Remove it, or give -o a new or empty folder.")


def _copy_final(folder: RunFolder, target: Path) -> None:
    """Copies the job's final model. It makes no hard links, since an edit of one would change the job's model too."""
    recorded = (read_object(folder.manifest, MANIFEST_VERSION) or {}).get("files", {})
    prefix = f"{folder.export.relative_to(folder.root)}/"
    for name in {*listed(folder.export), *(each.removeprefix(prefix) for each in recorded if each.startswith(prefix))}:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder.export / name, target / name)
        if prefix + name in recorded and recorded[prefix + name] != file_entry(target / name):
            raise UserError(f"{folder.export / name} has changed since the job wrote it. Restore it.")


def _convert(
    spec: JobSpec, folder: RunFolder, checkpoint: Path, to: Path, model: Path | None, others: list[int], talk: Dialogue
) -> list[str]:
    arguments = [str(folder.root), str(checkpoint), str(to), *([f"--model={model.expanduser()}"] if model else [])]
    done = run_program("export", arguments, vars(spec), False, talk.terminal)
    if done.returncode:
        raise UserError(f"The export stopped with status {done.returncode}. {done.stderr.strip()[-2000:]}")
    answer = json.loads(done.stdout)
    if "damage" in answer:
        if checkpoint.name not in names_in(checkpoint.parent):
            raise UserError(f"The job has dropped {checkpoint.name} meanwhile, for a newer one. Export again.")
        advice = f"Restore it from a backup{f', or export {step_list(others)}' if others else ''}."
        raise UserError(f"{checkpoint} is damaged ({answer['damage']}). {advice}")
    if "error" in answer:
        raise UserError(answer["error"])
    return list(answer["notes"])
