"""Sets up the runner's log, its variables and a private folder, before torch is imported."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger("rollcall_runner")
_LONGEST_TEMP_FOLDER = 40  # a socket's path has at most 107 bytes, and vLLM's own have long names
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first one wins
_EXPANDABLE = "expandable_segments:True"
trainers_variables: set[str] = set()  # set for the trainer alone; an engine on a GPU chooses its own


def log_to_stdout() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # Megatron reports, many times over, that it runs without Transformer Engine, which is how it is meant to run here.
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")  # of how Megatron calls it
    logging.getLogger("megatron").setLevel(logging.ERROR)


def prepare_environment(gpus: int, ranks: int, nodes: int) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # its port would describe the job to anyone on the node
    if ranks > 1:
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) * nodes // ranks))
            trainers_variables.add("OMP_NUM_THREADS")
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's sequence parallelism counts on it
    if gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in _ALLOCATOR_VARIABLES:  # the trainer turns it on later; vLLM and the shared bucket cannot have it
        options = os.environ.get(name, "").split(",")
        kept = [option for option in options if option.replace(" ", "") != _EXPANDABLE]
        if kept != options:
            os.environ[name] = ",".join(kept)


def trainers_allocator_options() -> str:
    """Returns the allocator's options, the user's last so that they win. PyTorch resets any that it is not given."""
    own = next((os.environ[name] for name in _ALLOCATOR_VARIABLES if os.environ.get(name)), "")
    return f"{_EXPANDABLE},{own}" if own else _EXPANDABLE


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yields a folder for sockets and shared memory. Only this user can enter it, whereas loopback is open to all."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rollcall-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)
