"""Runs inside vLLM's workers, and moves what they would exchange over TCP into a folder that only the user can enter.

vLLM meets through a `TCPStore`, which listens on every interface, and pickles objects over gloo. It has an option for
neither. But each worker imports its `--worker-extension-cls` before it joins the others, hence the patch on import.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from rollcall.spec import staged
from rollcall_runner.rollout.vllm.guard import FOLDER_VARIABLE


class PrivateWorker:
    """Serves as the worker extension of a server that needs no other."""


class _ByFile:
    """Passes a pickle by private file, so only its name crosses the socket. vLLM sends classes that JSON cannot."""

    def __init__(self, message: IO[bytes]) -> None:
        self._message, self._folder = message, Path(os.environ[FOLDER_VARIABLE])

    def dump(self, value: Any) -> None:
        data = pickle.dumps(value)
        digest = hashlib.sha256(data).digest()
        with staged(self._folder / digest.hex()) as partial:
            partial.write_bytes(data)
        self._message.write(digest)

    def load(self) -> Any:
        return pickle.loads((self._folder / self._message.read().hex()).read_bytes())


def _meet_in_a_file(url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    parts = urlsplit(url)
    query, path = dict(parse_qsl(parts.query)), Path(os.environ[FOLDER_VARIABLE], f"store-{parts.port}")
    rank, size = int(query["rank"]), int(query["world_size"])
    yield dist.FileStore(str(path), size), rank, size


if FOLDER_VARIABLE in os.environ:
    importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers["tcp"] = _meet_in_a_file
    vars(dist.distributed_c10d).update(_pickler=_ByFile, _unpickler=_ByFile)
