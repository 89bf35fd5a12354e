"""Merges a checkpoint's adapters into the frozen model's files, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rollcall.spec import UserError
from rollcall.spec.families import Family
from rollcall_runner.export.pieces import Kind
from rollcall_runner.export.writing import BLOCK_BYTES, Planned
from rollcall_runner.models.adapter_files import Adapted, factor_name, is_adapted
from rollcall_runner.models.dither import dither_keys, to_bf16
from rollcall_runner.models.weight_files import HEAD, Place, StoredBytes, places_of, stored_bytes

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def merged_tensors(
    model: Path, family: Family, factors: Mapping[str, np.ndarray], adapted: Adapted, kind: Kind
) -> Iterator[Planned]:
    """Plans the tensors that the job's trainer would export, but for those that it only carries."""
    stored = stored_bytes(model)
    if adapted.tied and HEAD in stored:
        stored.setdefault(family.embedding, stored.pop(HEAD))
    for stored_name, its in stored.items():
        if stored_name.startswith(family.carried) or stored_name.endswith("rotary_emb.inv_freq"):
            continue
        if its.kind not in (*_FLOATS, "BF16"):
            raise UserError(f"{its.file}: {stored_name} is of the type {its.kind}, which cannot be merged.")
        is_fp32 = kind.width == 4 or stored_name.endswith("e_score_correction_bias")
        for name, place in places_of(stored_name, its.shape):
            pair = [factors[factor_name(name, letter)] for letter in "AB"] if is_adapted(name) else []
            blocks = _blocks(name, its, place, pair, adapted.alpha / adapted.rank, is_fp32)
            size = math.prod(place.shape) * (4 if is_fp32 else 2)
            yield Planned(name, "F32" if is_fp32 else "BF16", place.shape, size, blocks)


def as_fp32(bits: np.ndarray) -> np.ndarray:
    """Reads the bits of fp32 or bf16 numbers."""
    return (bits.astype(np.uint32) << 8 * (4 - bits.itemsize)).view(np.float32)


def _blocks(
    name: str, stored: StoredBytes, place: Place, pair: list[np.ndarray], scale: float, is_fp32: bool
) -> Iterator[memoryview]:
    rows, columns = place.shape[0], math.prod(place.shape[1:])
    row_bytes, most = columns * stored.size // math.prod(stored.shape), max(1, BLOCK_BYTES // (4 * columns))
    first = place.first_row + (place.expert * stored.shape[1] if place.expert else 0)
    for start in range(0, rows, most):
        stop = min(start + most, rows)
        content = stored.read((first + start) * row_bytes, (first + stop) * row_bytes)
        if stored.kind == "BF16":
            weight = as_fp32(np.frombuffer(content, "<u2"))
        else:
            weight = np.frombuffer(content, _FLOATS[stored.kind]).astype(np.float32)
        bits = weight.view(np.uint32) if is_fp32 else _nearest_bf16(weight)  # as the trainer has loaded it
        if pair:
            exact = (pair[1][start:stop] @ pair[0]) * np.float32(scale) + as_fp32(bits).reshape(-1, columns)
            bits = exact if is_fp32 else to_bf16(exact, *dither_keys(name, range(start, stop), range(columns)))
        yield bits.data


def _nearest_bf16(numbers: np.ndarray) -> np.ndarray:
    """Rounds a tie to the even one."""
    bits = numbers.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
