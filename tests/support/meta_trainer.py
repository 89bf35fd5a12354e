"""Builds one rank of a job's trainer at full size on meta tensors, and prints the most bytes that each phase held.

Run it as `python -m tests.support.meta_trainer MODEL SETTINGS...`, in a process of its own: it patches torch.
"""

import functools
import itertools
import json
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollcall.spec.settings import RlSettings
from rollcall_runner.training import cpu_stand_ins
from rollcall_runner.training.checkpoint_shards import in_model_space
from rollcall_runner.training.model import policy, weights
from rollcall_runner.training.optimizer import Optimizer
from rollcall_runner.training.process_groups import process_groups

META = torch.device("meta")


class Peaks(TorchDispatchMode):
    """Counts live storages. A meta tensor stands for the GPU's memory, unless it is or follows a copy to the host."""

    def __init__(self):
        super().__init__()
        self.places, self.held, self.most = {}, {"gpu": 0, "host": 0}, {"gpu": 0, "host": 0}

    def take(self):
        most, self.most = self.most, dict(self.held)
        return most

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, first = dict(kwargs or {}), args[0] if args else None
        if function is torch.ops.aten.copy_.default and first.is_meta:  # it allocates nothing, and is slow
            return first
        if function is torch.ops.aten._local_scalar_dense.default and first.is_meta:  # Adam's count of steps
            return 0.0
        place = self.places.get(id(first.untyped_storage()), "gpu") if torch.is_tensor(first) else "gpu"
        if function is torch.ops.aten._to_copy.default and first.is_meta and str(kwargs.get("device")) == "cpu":
            kwargs["device"], place = META, "host"
        made = function(*args, **kwargs)
        for storage in (each.untyped_storage() for each in tree_leaves(made) if torch.is_tensor(each) and each.is_meta):
            if id(storage) not in self.places:
                self.places[id(storage)] = place
                self.held[place] += storage.nbytes()
                self.most[place] = max(self.most[place], self.held[place])
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return made

    def _free(self, key, size):
        self.held[self.places.pop(key)] -= size


class NoWeights:
    """Gives each slice of a checkpoint as one element on the host, which a copy does not count."""

    def __init__(self, folder):
        self.shapes = {}

    def require(self, shapes):
        self.shapes = shapes

    def read(self, name, dim, start, length):
        return torch.empty(1, device=META).expand(self.shapes[name]).narrow(dim, start, length)


def measure(model, settings):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=settings.gpus)
    team = type("Team", (), {"device": torch.device("cpu")})()
    groups = process_groups(team, settings.tp, settings.pp, settings.ep)
    torch.cuda.current_device = lambda: META
    found = {}
    with Peaks() as peaks:
        with META:
            built = policy.Policy(model, META, torch.bfloat16, groups, settings.recompute, settings.lora)
        optimizer = Optimizer(built.module, settings, built.load)
        found["start-up"] = peaks.take()
        for _ in itertools.islice(built.weights(), 1200):  # three layers; the others are alike
            pass
        found["sync"] = peaks.take()
        state = built.sharded_state({"dp_cp_group": groups.dp_cp})
        in_model_space(optimizer.flat_states(), state, built.vocabulary)
        found["resume"] = peaks.take()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return found


if __name__ == "__main__":
    cpu_stand_ins.install()
    type_name = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to: type_name(tensor, *to) if to else type_name(tensor).replace("meta.", "")
    initialize = parallel_state.initialize_model_parallel
    parallel_state.initialize_model_parallel = functools.partial(initialize, create_gloo_process_groups=False)
    weights.HfWeights = NoWeights
    print(json.dumps([measure(Path(sys.argv[1]), RlSettings(json.loads(each))) for each in sys.argv[2:]]))
