"""Reads parts of tensors from a checkpoint in torch's distributed format, without torch.

`.metadata` says which box of which whole tensor each piece holds. A piece is a file of `torch.save`, which is a zip
without compression, somewhere in a `.distcp` file. Values are only moved, so they are read as unsigned integers.
"""

from __future__ import annotations

import io
import json
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rollcall.spec import UserError
from rollcall.spec.checkpoint_folders import steps_of
from rollcall.spec.manifest import checksum, file_entry
from rollcall.spec.shapes import newer_format
from rollcall_runner.models.adapter_files import Adapted

NEWEST_VERSION = 3  # of a checkpoint's format
_OF_THE_MODEL = ("embedding.", "decoder.", "output_layer.")  # the rest is the optimizer's


class Kind(NamedTuple):
    """Describes a type of element."""

    in_torch: str
    in_safetensors: str
    width: int


KINDS = {
    kind.in_torch: kind for kind in (Kind("float32", "F32", 4), Kind("bfloat16", "BF16", 2), Kind("float16", "F16", 2))
}


class Damaged(Exception):
    """A checkpoint's file is damaged. The argument names the file and the cause."""


class _Piece:
    def __init__(self, file: IO[bytes], place: Any, chunk: Any) -> None:
        self.corner, self.shape = tuple(chunk.offsets), tuple(chunk.sizes)
        self._file, self._offset, self._length = file, place.offset, place.length

    @cached_property
    def _layout(self) -> tuple[int, int, tuple[int, ...]]:
        """Verifies the piece, and gives the place of its storage, its first element in that, and its strides."""
        with zipfile.ZipFile(_Window(self._file, self._offset, self._length)) as archive:
            if archive.testzip():
                raise ValueError("a checksum differs")
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise ValueError("it is not little-endian")
            _, first, shape, strides = _Unpickler(archive.open(members["data.pkl"])).load().arguments[:4]
        if tuple(shape) != self.shape or members["data/0"].compress_type != zipfile.ZIP_STORED:
            raise ValueError("a piece is not as .metadata describes it")
        header = self._offset + members["data/0"].header_offset
        name, extra = struct.unpack("<HH", os.pread(self._file.fileno(), 4, header + 26))
        return header + 30 + name + extra, first, tuple(strides)

    def read(self, corner: Sequence[int], shape: Sequence[int], width: int) -> np.ndarray:
        """Reads a box, whose corner counts from the piece's own."""
        with _as_damage(Path(self._file.name).name):
            storage, first, strides = self._layout
            first += sum(at * stride for at, stride in zip(corner, strides, strict=True))
            count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            content = os.pread(self._file.fileno(), count * width, storage + first * width)
            return np.ndarray(shape, f"u{width}", content, strides=[stride * width for stride in strides])


class WholeTensor:
    def __init__(self, key: str, kind: Kind, shape: Sequence[int], pieces: list[_Piece]) -> None:
        self.key, self.kind, self.shape, self._pieces = key, kind, tuple(shape), pieces

    def read(self, start: int, stop: int, expert: int | None = None) -> np.ndarray:
        """Reads some rows of the tensor, or of one expert of a stack."""
        lead = [] if expert is None else [(expert, expert + 1)]
        box = [*lead, (start, stop), *((0, size) for size in self.shape[len(lead) + 1 :])]
        rows, filled = np.empty([high - low for low, high in box], f"u{self.kind.width}"), 0
        for piece in self._pieces:
            lows = [max(low, at) for (low, _), at in zip(box, piece.corner, strict=True)]
            highs = [min(high, at + size) for (_, high), at, size in zip(box, piece.corner, piece.shape, strict=True)]
            if all(low < high for low, high in zip(lows, highs, strict=True)):
                place = tuple(slice(a - low, b - low) for a, b, (low, _) in zip(lows, highs, box, strict=True))
                corner = [low - at for low, at in zip(lows, piece.corner, strict=True)]
                rows[place] = piece.read(corner, rows[place].shape, self.kind.width)
                filled += math.prod(rows[place].shape)
        if filled != rows.size:
            raise Damaged(f".metadata: the pieces of {self.key} do not make it up")
        return rows


def model_tensors(checkpoint: Path, cleanup: ExitStack) -> tuple[dict[str, WholeTensor], Adapted | None]:
    """Opens the model's part of a checkpoint, and describes its adapters, if that is all that it holds.

    Its files stay open, since a running job may drop it meanwhile.
    """
    with _as_damage("progress.json"):
        progress = json.loads((checkpoint / "progress.json").read_bytes())
        if progress["version"] > NEWEST_VERSION:
            raise UserError(newer_format(checkpoint))
        is_sealed = progress["version"] > 1
        if is_sealed and progress["checksum"] != checksum(progress):
            raise ValueError("its checksum differs")
        if progress["steps_done"] != steps_of(checkpoint):
            raise ValueError("it is another step's")
        adapted = Adapted(**progress["lora"]) if "lora" in progress else None
    files: dict[str, IO[bytes]] = {}
    with _as_damage(".metadata"), (checkpoint / ".metadata").open("rb") as pickled:
        if is_sealed and file_entry((checkpoint / ".metadata").resolve()) != progress["files"][".metadata"]:
            raise ValueError("its checksum differs")
        metadata = _Unpickler(pickled).load()
        places = {(at.fqn, tuple(getattr(at, "offset", None) or ())): to for at, to in metadata.storage_data.items()}

        def piece(key: str, chunk: Any) -> _Piece:
            name = Path((place := places[key, tuple(chunk.offsets)]).relative_path).name
            with _as_damage(name):
                files[name] = files.get(name) or cleanup.enter_context((checkpoint / name).open("rb", buffering=0))
            return _Piece(files[name], place, chunk)

        tensors = {
            key: WholeTensor(key, KINDS[its.properties.state[0]], its.size, [piece(key, each) for each in its.chunks])
            for key, its in metadata.state_dict_metadata.items()
            if key.startswith(_OF_THE_MODEL) and hasattr(its, "chunks")
        }
    return tensors, adapted


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (Damaged, UserError, PermissionError):
        raise
    except Exception as error:  # damaged bytes can make a parser raise anything
        raise Damaged(f"{name}: {getattr(error, 'strerror', None) or error}") from error


class _Record:
    """Stands in for every class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Unpickler(pickle.Unpickler):
    """Imports nothing, and so runs no code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or name in KINDS):
            return tuple if name == "Size" else name
        return dict if name == "OrderedDict" else type(name, (_Record,), {})

    def persistent_load(self, pid: Any) -> None:
        """Passes over a tensor's storage, which is read in parts."""


class _Window(io.RawIOBase):
    """Shows a part of a file as a file of its own."""

    def __init__(self, file: IO[bytes], offset: int, length: int) -> None:
        self._file, self._offset, self._length, self._place = file, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._length)[whence])
        return self._place

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._place)
        content = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._offset + self._place)
        self._place += len(content)
        return content
