"""Trainers inside the tests' own process, on the card where there is one."""

import functools

import torch
from tests.support.jobs import rl_settings

from rollcall.fit.memory import EXPORT_SHARD_BYTES
from rollcall_runner.runtime.team import Team
from rollcall_runner.training.atomic_folder import atomic_folder
from rollcall_runner.training.export import write_model
from rollcall_runner.training.trainer import Trainer


@functools.cache  # a process has one process group
def team():
    return Team(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))


def trainer_for(folder, dtype=torch.float32, **changes):
    return Trainer(team(), folder, dtype, rl_settings(**{"max_grad_norm": 1e9} | changes))


def export_model(team, weights, source, target, shard_bytes=EXPORT_SHARD_BYTES):
    with atomic_folder(target, team) as folder:
        write_model(team, weights, source, folder, shard_bytes)
