"""Writes a checkpoint's model as its job would have at its end: the same tensors, config, tokenizer and template."""

from __future__ import annotations

import shutil
from contextlib import ExitStack
from pathlib import Path

from rollcall.fit.memory import EXPORT_SHARD_BYTES
from rollcall.fit.model_overrides import with_overrides
from rollcall.fit.model_shape import ModelShape
from rollcall.spec import JobSpec, RunFolder, UserError, write_json
from rollcall.spec.fingerprints import fingerprint
from rollcall.spec.uncopied import is_untouched
from rollcall_runner.export.pieces import model_tensors
from rollcall_runner.export.table import STORED_EMBEDDING, STORED_HEAD, Mismatch, planned_tensors
from rollcall_runner.export.writing import copied_tensors, write_weights
from rollcall_runner.models.description import DESCRIPTION_FILES, copy_description
from rollcall_runner.models.files import local_model, read_config
from rollcall_runner.models.hub import download_model
from rollcall_runner.models.view import changed_files
from rollcall_runner.tasks.chat.loading import load_chat, own_template

_OTHER_PLACE = "--model names a folder that has the model which the job began with."


def convert(
    spec: JobSpec,
    run: RunFolder,
    checkpoint: Path,
    target: Path,
    model: Path | None = None,
    shard_bytes: int = EXPORT_SHARD_BYTES,
) -> list[str]:
    """Fills `target`, and returns notes for the user. `model` stands in for the folder that the job began with."""
    source = model or _source(spec, run)
    with ExitStack() as cleanup:
        stored = model_tensors(checkpoint, cleanup)
        config = read_config(source / "config.json")
        try:
            shape = ModelShape.of(config)
            tensors = planned_tensors(stored, shape)
        except (Mismatch, ValueError) as error:
            raise UserError(f"{checkpoint} is not of the model in {source}: {error}. {_OTHER_PLACE}") from error
        tensors += copied_tensors(source, shape.family.carried) if shape.family.carried else ()
        _require_room(target, sum(tensor.size for tensor in tensors))
        copy_description(source, target, stored[STORED_EMBEDDING].kind.in_torch)
        if source != run.export:  # which has the job's changes already
            _apply_changes(spec, source, target, is_tied=STORED_HEAD not in stored)
        write_weights(tensors, target, shard_bytes)
    return [] if model else _notes(spec, source)


def _source(spec: JobSpec, run: RunFolder) -> Path:
    """Finds the config and the tokenizer. A job that has ended has its own, and needs no other model."""
    for own in (run.export, run.start_model):
        if (own / "config.json").exists():
            return own
    try:
        return local_model(spec) or download_model(spec, list(DESCRIPTION_FILES))
    except UserError as error:
        cause = f"The config and tokenizer come from {spec.model}, which cannot be had here."
        raise UserError(f"{cause} {_OTHER_PLACE}") from error


def _apply_changes(spec: JobSpec, source: Path, target: Path, is_tied: bool) -> None:
    settings, project, config = spec.rl, Path(spec.project_dir), read_config(target / "config.json")
    if config.get("tie_word_embeddings") and not is_tied:  # its stored head differed from the embedding
        config["tie_word_embeddings"] = False
    if overrides := settings.model_config.mapping:
        config = with_overrides(config, overrides)
    write_json(target / "config.json", config)
    template, turn_ends = own_template(settings, project), load_chat(source, settings, project).added_stop_ids
    for name, content in changed_files(target, config, {}, template, turn_ends).items():
        if isinstance(content, str):
            (target / name).write_text(content, encoding="utf-8")
        else:
            write_json(target / name, content)


def _require_room(target: Path, size: int) -> None:
    if (free := shutil.disk_usage(target).free) < size:
        raise UserError(
            f"The model takes {size / 2**30:,.1f} GiB, and {target.parent} has {free / 2**30:,.1f} GiB free. Give -o "
            "a folder on another disk, or make room with `rollcall clean`."
        )


def _notes(spec: JobSpec, source: Path) -> list[str]:
    items = [each for each in spec.provenance.get("uncopied", ()) if Path(each["path"]) == source.resolve()]
    if any(not is_untouched(each, source) and fingerprint(source) != each["sha256"] for each in items):
        return [f"{source} has changed since the job began, and the config and tokenizer are today's. {_OTHER_PLACE}"]
    return []
