"""One of vLLM's models in this process, without a server. It needs vLLM's own Python."""

from contextlib import contextmanager

from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, model_parallel_is_initialized
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

from rollcall_runner.rollout.vllm.reload import Reloader


@contextmanager
def vllm_model(folder, trusts_plain_layers=False):
    """Yields the model, its reloader and its checkpoint's tensors."""
    config = EngineArgs(str(folder), dtype="bfloat16", enforce_eager=True).create_engine_config()
    with set_current_vllm_config(config):
        if not model_parallel_is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
        model = get_model(vllm_config=config)
        like = next(model.parameters())
        weights = [(name, tensor.to(like)) for name, tensor in sorted(load_file(folder / "model.safetensors").items())]
        yield model, Reloader(model, config, trusts_plain_layers), weights
