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
from rollcall_runner.export.merging import as_fp32, merged_tensors
from rollcall_runner.export.pieces import model_tensors
from rollcall_runner.export.table import STORED_EMBEDDING, STORED_HEAD, Mismatch, planned_tensors, stored_factors
from rollcall_runner.export.writing import copied_tensors, write_weights
from rollcall_runner.models.adapter_files import ADAPTER_FOLDER, base_of, frozen_digest, write_adapter
from rollcall_runner.models.description import DESCRIPTION_FILES, copy_description
from rollcall_runner.models.files import local_model, read_config
from rollcall_runner.models.hub import download_model
from rollcall_runner.models.view import changed_files
from rollcall_runner.models.weight_files import stored_tensors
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
    with ExitStack() as cleanup:
        stored, adapted = model_tensors(checkpoint, cleanup)
        source = model or _source(spec, run, with_weights=bool(adapted))
        config, factors = read_config(source / "config.json"), {}
        try:
            shape = ModelShape.of(config)
            if adapted:
                if frozen_digest(source, shape.family) != adapted.frozen:
                    raise Mismatch("its adapters were trained on other weights")
                factors = {name: as_fp32(bits) for name, bits in stored_factors(stored, shape)}
                kind, is_tied = next(iter(stored.values())).kind, adapted.tied
                tensors = list(merged_tensors(source, shape.family, factors, adapted, kind))
            else:
                tensors = planned_tensors(stored, shape)
                kind, is_tied = stored[STORED_EMBEDDING].kind, STORED_HEAD not in stored
        except (Mismatch, ValueError) as error:
            raise UserError(f"{checkpoint} is not of the model in {source}: {error}. {_OTHER_PLACE}") from error
        tensors += copied_tensors(source, shape.family.carried) if shape.family.carried else ()
        _require_room(target, sum(tensor.size for tensor in tensors) + sum(each.nbytes for each in factors.values()))
        copy_description(source, target, kind.in_torch)
        if source != run.export:  # which has the job's changes already
            _apply_changes(spec, source, target, is_tied)
        write_weights(tensors, target, shard_bytes)
        if adapted:
            base = {"base_model_name_or_path": str(model.resolve())} if model else base_of(spec, run)
            write_adapter(target / ADAPTER_FOLDER, factors.items(), adapted, shape.family, base)
    return [] if model else _notes(spec, source)


def _source(spec: JobSpec, run: RunFolder, with_weights: bool) -> Path:
    """Finds the model that the job began with. For the config and the tokenizer alone, the job's export will do."""
    for own in (run.start_model,) if with_weights else (run.export, run.start_model):
        if (own / "config.json").exists():
            return own
    try:
        found = local_model(spec) or download_model(spec, [*DESCRIPTION_FILES, *["*.safetensors*"] * with_weights])
        if with_weights:
            stored_tensors(found)  # the Hub's cache may have only some of the files
        return found
    except UserError as error:
        needed = "frozen weights" if with_weights else "config and tokenizer"
        raise UserError(f"The {needed} come from {spec.model}, which cannot be had here. {_OTHER_PLACE}") from error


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
