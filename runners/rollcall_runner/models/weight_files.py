"""Finds a checkpoint's safetensors files and their tensors. Only the headers are read, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.spec import UserError
from rollcall.spec.families import family_of, text_config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_AGAIN = "Download or save the model again."


class StoredTensor(NamedTuple):
    file: Path
    shape: list[int]


class Place(NamedTuple):
    """Locates a tensor, which may be a part of a stack of experts."""

    stored_name: str
    shape: list[int]
    expert: int | None = None
    first_row: int = 0


class StoredBytes(NamedTuple):
    file: Path
    shape: list[int]
    kind: str  # as safetensors spells it
    offset: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        with self.file.open("rb") as opened:
            opened.seek(self.offset + start)
            return opened.read(stop - start)


def entry_file(folder: Path) -> str:
    """Names the file of weights, or their index, that transformers opens. A single file wins over a stale index."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    return named or (SINGLE_FILE if (folder / SINGLE_FILE).is_file() else INDEX)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Lists a checkpoint's tensors."""
    entry = folder / (name := entry_file(folder))
    if not entry.exists():
        wanted = f"{SINGLE_FILE} or {INDEX}" if name == INDEX else name
        raise UserError(f"{folder} has no {wanted}. Save it with save_pretrained().")
    promised = _read_index(entry) if entry.suffix == ".json" else {}
    tensors: dict[str, StoredTensor] = {}
    for file in [folder / name for name in sorted(set(promised.values()))] if promised else [entry]:
        for name, shape in _shapes(file).items():
            if tensors.setdefault(name, StoredTensor(file, shape)).file != file:
                raise UserError(f"{file}: {name} is in {tensors[name].file.name} too. {_AGAIN}")
    if lacking := sorted(promised.keys() - tensors.keys() - {EMBEDDING, HEAD}):
        raise UserError(f"{folder / promised[lacking[0]]}: it lacks {lacking[0]}, which the index lists. {_AGAIN}")
    return tensors


def stored_bytes(folder: Path) -> dict[str, StoredBytes]:
    """Locates each tensor's bytes. The library reads bf16 only with torch."""
    found = {}
    for file in sorted({its.file for its in stored_tensors(folder).values()}):
        with file.open("rb") as opened:
            header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            data = opened.tell()
        for name in sorted(header.keys() - {"__metadata__"}):
            start, stop = header[name]["data_offsets"]
            found[name] = StoredBytes(file, header[name]["shape"], header[name]["dtype"], data + start, stop - start)
    return found


def places_of(name: str, shape: list[int]) -> Iterator[tuple[str, Place]]:
    """Gives each expert of a stack the names that it has on its own."""
    prefix, _, kind = name.rpartition(".")
    if not prefix.endswith(".experts") or len(shape) != 3:
        yield name, Place(name, shape)
        return
    projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    rows = shape[1] // len(projections)
    for expert in range(shape[0]):
        for number, projection in enumerate(projections):
            yield f"{prefix}.{expert}.{projection}.weight", Place(name, [rows, shape[2]], expert, number * rows)


def has_standard_names(folder: Path) -> bool:
    """Says whether transformers would find the weights. vLLM also serves others, such as Mistral's format."""
    return (folder / SINGLE_FILE).exists() or (folder / INDEX).exists()


def check_weights(folder: Path, config: Mapping[str, Any], is_trained: bool) -> None:
    if not (is_trained or has_standard_names(folder)) and (files := sorted(folder.glob("*.safetensors"))):
        for file in files:
            _shapes(file)
        return
    tensors = stored_tensors(folder)
    if not is_trained:  # a server takes families whose tensors have other names
        return
    family, config = family_of(config), text_config(config)
    fused = next((name for name in tensors if name.endswith("experts.gate_up_proj")), None)
    if fused and not (family.experts and family.experts.may_be_stacked):
        raise UserError(
            f"{folder}: {fused} holds all experts of a layer, and the trainer and vLLM read them one by one. Build a "
            "model with from_config(), give it these weights with load_state_dict(), and call its save_pretrained()."
        )
    ends = [name for name in (family.embedding, HEAD) if name in tensors]
    needed = [f"{family.prefix}.layers.{n}.input_layernorm.weight" for n in range(config.get("num_hidden_layers") or 0)]
    if not (ends and config.get("tie_word_embeddings")):
        needed += [family.embedding, HEAD]
    elif family.embedding != EMBEDDING:  # only under that name can a model's view make it from the head
        needed.append(family.embedding)
    if lacking := [name for name in needed if name not in tensors]:
        raise UserError(f"{folder}: its weights lack {lacking[0]}, which config.json calls for. {_AGAIN}")
    for name in ends:
        if (rows := tensors[name].shape[0]) != config.get("vocab_size", rows):
            raise UserError(f"{folder}: {name} has {rows} rows, but vocab_size is {config['vocab_size']}. {_AGAIN}")


def _read_index(path: Path) -> dict[str, str]:
    try:
        return {name: str(file) for name, file in json.loads(path.read_text(encoding="utf-8"))["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: this is no index of weights ({error!r}). {_AGAIN}") from error


def _shapes(file: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    if not file.exists():
        raise UserError(f"{file}: the index lists this file, but it is missing. {_AGAIN}")
    try:
        refuse_pointer(file)
        with safe_open(file, "numpy") as opened:
            return {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118 (no mapping)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file}: no whole safetensors file ({error}). {_AGAIN}") from error


def refuse_pointer(file: Path) -> None:
    with file.open("rb") as opened:
        if opened.read(24) == b"version https://git-lfs.":
            raise UserError(f"{file}: this is git-lfs's pointer, not the file itself. Run `git lfs pull` beside it.")
