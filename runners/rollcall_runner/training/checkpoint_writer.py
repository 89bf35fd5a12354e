"""Writes a checkpoint on a second thread, from the trainer's tensors or from a copy beside them.

They do not change until the next update, so a copy is made only where the GPU has room to spare. Megatron's own
asynchronous save always makes one on the host, in a process of its own, and needs a package that the image lacks.
"""

from __future__ import annotations

import math
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistSaveShardedStrategy,
    _replace_state_dict_keys_with_sharded_keys,
    mcore_to_pyt_state_dict,
)
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _split_by_size_and_type

from rollcall.fit.memory import CHECKPOINT_FILE_BYTES
from rollcall_runner.runtime.team import Team

_PIECE_BYTES = 2**24


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies through a little pinned memory, so that this thread meets its page faults outside any call of CUDA's."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    staged = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=tensor.is_cuda)
    targets, sources = (each.reshape(-1).view(torch.uint8).split(_PIECE_BYTES) for each in (whole, tensor))
    for target, source in zip(targets, sources, strict=True):
        target.numpy()[:] = staged[: len(source)].copy_(source).numpy()  # NumPy copies on this thread alone.
    return whole


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Writes many files, since torch keeps its copy of each tensor on the host until that tensor's file ends."""
        size = sum(item.tensor_storage_size() or 0 for item in plan.items)
        count = max(self.thread_count, math.ceil(size / CHECKPOINT_FILE_BYTES))
        files: queue.Queue[Any] = queue.Queue()
        for number, items in enumerate(filter(None, _split_by_size_and_type(count, plan.items))):
            name = f"{plan.storage_data.prefix}{number}.distcp"
            files.put((Path(self.path, name), name, items))
        written = self._write_data(planner, files)
        # torch only prints an error of its second thread, and would finish the checkpoint without that file.
        if len(written.wait()) != len(plan.items):
            raise OSError("one of its files could not be written")
        return written


class _Planner(MCoreSavePlanner):
    stream: torch.cuda.Stream | None = None  # on which to read a GPU's copy, so that training's kernels do not wait

    def transform_object(self, write_item: Any, object: Any) -> Any:
        """Gives a view on the host a storage of just its own bytes, in place. torch would copy it to get one."""
        if isinstance(object, torch.Tensor) and object.is_cpu and object.is_contiguous() and object.numel():
            as_bytes = object.detach().reshape(-1).view(torch.uint8)
            return torch.from_numpy(as_bytes.numpy()).view(object.dtype).view(object.shape)
        if isinstance(object, torch.Tensor) and self.stream:
            # Going back to this new thread's default stream would make a context on the first GPU, for every rank.
            torch.cuda.set_stream(self.stream)
            return on_host(object)
        return super().transform_object(write_item, object)


class PlannedSave(TorchDistSaveShardedStrategy):
    """Splits Megatron's save in two. Only the first half uses the default process group."""

    def __init__(self, state: dict[str, Any], folder: Path, validates: bool, room: float) -> None:
        """Copies the tensors if they are all on one device, and take at most `room` bytes of it."""
        super().__init__()
        self._room, self.copies = room, list[torch.Tensor]()
        self._stream: torch.cuda.Stream | None = None
        dist_checkpointing.save(state, str(folder), self, validate_access_integrity=validates)

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Path) -> None:
        by_key, _, _ = _replace_state_dict_keys_with_sharded_keys(sharded_state_dict, keep_only_main_replica=True)
        shards = [each for its in by_key.values() for each in its if isinstance(each, ShardedTensor)]
        devices = {each.data.device for each in shards}
        if len(devices) == 1 and sum(each.data.nbytes for each in shards) < self._room:
            for each in shards:
                each.data = each.data.detach().clone(memory_format=torch.contiguous_format)
            self.copies = [each.data for each in shards]
            if (device := devices.pop()).type == "cuda":
                self._stream = torch.cuda.Stream(device)
                self._stream.wait_stream(torch.cuda.current_stream(device))
        self._tensors, self._folder = mcore_to_pyt_state_dict(by_key, False), Path(checkpoint_dir)

    def write(self, team: Team) -> None:
        # With one thread, torch would pin a copy of all the weights, and never give it back.
        writer = _Writer(self._folder, thread_count=2, sync_files=False)
        planner = _Planner(dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False)
        tensors, self._tensors, planner.stream = self._tensors, {}, self._stream
        # A rank that is alone would encode its plans for itself, and keep Python's lock from training meanwhile.
        dcp.save(tensors, storage_writer=writer, planner=planner, process_group=team.group, no_dist=team.size == 1)

    def sync(self, team: Team) -> None:
        """Flushes this rank's files, which the first rank cannot do for another node."""
        for path in self._folder.glob(f"__{team.rank}_*.distcp"):
            with path.open("rb") as file:
                os.fsync(file.fileno())


class Background:
    """Runs `work`, which calls its argument once it needs the trainer's tensors no more."""

    def __init__(self, work: Callable[[Callable[[], None]], None]) -> None:
        self._has_read, self._error = threading.Event(), list[BaseException]()
        # An executor's thread would keep a failed job from exiting, while it waits for a rank that is gone.
        self._thread = threading.Thread(target=self._run, args=[work], name="checkpoint", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, until_whole: bool) -> None:
        """Raises the work's error, if it has had one by then."""
        if until_whole:
            self._thread.join()
        self._has_read.wait()
        if self._error:
            raise self._error.pop()

    def _run(self, work: Callable[[Callable[[], None]], None]) -> None:
        try:
            work(self._has_read.set)
        except BaseException as error:
            self._error.append(error)
        finally:
            self._has_read.set()
