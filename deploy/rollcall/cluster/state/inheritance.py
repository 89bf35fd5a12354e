"""Gives a job its parent's checkpoint or model, as hard links in its own folder.

They take no space, and nothing is ever written in place. So either job may drop its checkpoints, or be removed, and the
other's stay whole.
"""

from __future__ import annotations

import dataclasses
import itertools
import shutil
from pathlib import Path

from rollcall.cluster.host.copies import create_folder, link_or_copy
from rollcall.cluster.host.records import Record, create_record, names_in, read_record
from rollcall.cluster.state.store import Store
from rollcall.spec import JobSpec, RunFolder, UserError, staged, write_atomically
from rollcall.spec.checkpoint_folders import saved_folders, steps_of
from rollcall.spec.lineage import Link
from rollcall.sweep.readers import make_folder


def saved_steps(folder: RunFolder) -> dict[int, Path]:
    return {steps_of(path): path for path in saved_folders(folder.checkpoints)}


def stored_lineage(folder: RunFolder) -> list[Record]:
    """Reads a job's lineage, which is empty until the job has all of its parent's files."""
    return list((read_record(folder.lineage, {"links": list}) or {"links": []})["links"])


def inherit(store: Store, spec: JobSpec, link: Link) -> None:
    """Links the parent's files, unless that is done. It may be run again after a kill, and by several at once."""
    own, parent = store.run(spec.id), store.run(link.job)
    if stored_lineage(own):
        return
    make_folder(own.root, spec.provenance.get("readers"))
    try:
        if link.how == "chained":
            _link_folder(parent.export, own.start_model)
        else:
            link = _link_steps(own, parent, link)
        create_record(own.lineage, {"links": [*stored_lineage(parent), vars(link)]})
    except (OSError, shutil.Error) as error:
        raise UserError(f"{spec.id} goes on from {link.job}, whose files cannot be taken over: {error}") from error


def _link_steps(own: RunFolder, parent: RunFolder, link: Link) -> Link:
    saved = saved_steps(parent)
    step = link.step or max(saved, default=0)
    if step not in saved:
        raise FileNotFoundError(f"{parent.checkpoints} has no {f'step {step}' if step else 'checkpoint'}")
    for each, path in saved.items():
        if each == step or (each < step and link.how != "branched"):  # the one before stands in for a damaged one
            _link_folder(path, own.checkpoints / path.name)
    if parent.start_model.exists():  # which `kl-coef` refers to
        _link_folder(parent.start_model, own.start_model)
    own.samples.mkdir(exist_ok=True)
    ends = {"step": step, "eval": step + 1 if link.keeps_evaluations else 0}
    for name in set(names_in(parent.samples)).difference(names_in(own.samples)):
        kind, _, number = name.removesuffix(".jsonl").partition("-")
        if number.isdecimal() and int(number) < ends.get(kind, 0):
            with staged(own.samples / name) as partial:
                link_or_copy(parent.samples / name, partial)
    if parent.metrics.exists():  # for `status`, and since the checkpoints of 0.1 have no rows of their own
        with parent.metrics.open("rb") as rows:
            write_atomically(own.metrics, b"".join(itertools.islice(rows, step)))
    return dataclasses.replace(link, step=step)


def _link_folder(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    create_folder(target, lambda partial: shutil.copytree(source, partial, copy_function=link_or_copy))
