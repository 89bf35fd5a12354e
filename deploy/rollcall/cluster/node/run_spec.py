"""Writes the spec.json that the runner reads: the submitted spec, with what is known only once the job starts."""

from __future__ import annotations

import dataclasses

from rollcall.cluster.state.batch import Gate
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.inheritance import inherit, stored_lineage
from rollcall.cluster.state.winners import winners_link
from rollcall.spec import JobSpec
from rollcall.spec.lineage import parent_of


def write_spec(batch_folder: BatchFolder, spec: JobSpec, **provenance: object) -> JobSpec:
    """Adds to the spec's provenance, writes it into the run folder, and returns it."""
    spec = dataclasses.replace(spec, provenance=spec.provenance | provenance)
    spec.write(batch_folder.store.run(spec.id).spec)
    return spec


def write_with_verdict(batch_folder: BatchFolder, spec: JobSpec, gate: Gate | None) -> JobSpec:
    """Writes the spec with the verdict that has let the job start, if it has waited for a gate."""
    if not (gate and (verdict := batch_folder.verdict())):
        return write_spec(batch_folder, spec)
    after = {"scenario": gate.name, "jobs": gate.jobs, "verdict": verdict["verdict"], "reason": verdict["reason"]}
    return write_spec(batch_folder, spec, after=after)


def write_with_lineage(batch_folder: BatchFolder, spec: JobSpec) -> JobSpec:
    """Gives the job its parent's files, if it has a parent, and writes its lineage into the spec."""
    if link := parent_of(spec) or winners_link(batch_folder, spec):
        inherit(batch_folder.store, spec, link)
    lineage = stored_lineage(batch_folder.store.run(spec.id))
    return write_spec(batch_folder, spec, lineage=lineage) if lineage else spec
