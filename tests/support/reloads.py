"""`python -m tests.support.reloads FOLDER`, with vLLM's Python: prints what comes of good syncs and of bad ones."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from tests.support.models import tiny_model
from tests.support.vllm_model import vllm_model
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "tie_word_embeddings": False}


def sync(reloader, weights):
    """Sends five tensors at a time through memory that is then overwritten, as the bucket's is."""
    try:
        for start in range(0, len(weights), 5):
            bucket = [(name, tensor.clone()) for name, tensor in weights[start : start + 5]]
            reloader.load(bucket)
            for _, tensor in bucket:
                tensor.fill_(torch.nan)
        reloader.finish()
    except ValueError as error:
        return str(error)
    return None


def most_held(model, reloader, weights):
    """The most layers that hold copies at once. The vocabulary is padded, so vLLM never finds its two complete."""
    counts = []
    for each in weights:
        reloader.load([each])
        counts.append(sum(bool(get_layerwise_info(layer).loaded_weights) for layer in model.modules()))
    reloader.finish()
    return max(counts)


def outcomes(folder):
    with vllm_model(folder, trusts_plain_layers=True) as (model, reloader, weights):
        cold = {name: each.clone() for name, each in model.named_parameters() if each.numel()}

        def unchanged():
            return [name for name, each in cold.items() if torch.equal(model.get_parameter(name), each)]

        yield "doubled", [sync(reloader, [(name, 2 * tensor) for name, tensor in weights]), unchanged()]
        yield "restored", [sync(reloader, weights), sorted(cold.keys() - unchanged()), list(cold)]
        yield "most held", most_held(model, reloader, weights)
        yield "no norm", sync(reloader, [each for each in weights if each[0] != "model.norm.weight"])
        yield "a bias", sync(reloader, [("model.layers.0.self_attn.q_proj.bias", torch.zeros(128))])
        yield "an expert", sync(reloader, [("model.layers.0.mlp.experts.8.up_proj.weight", torch.zeros(64, 64))])


def in_place(folder):
    """Says whether each of three syncs was written in place, and whether every tensor then was right."""
    unpacked = mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm")  # as on a GPU
    with unpacked, vllm_model(folder, trusts_plain_layers=True) as (model, reloader, weights):
        cold = {name: each.clone() for name, each in model.named_parameters()}
        for factor in (2, 4, 1):
            was_in_place = reloader._writes_in_place
            error = sync(reloader, [(name, factor * tensor) for name, tensor in weights])
            yield was_in_place, error or all(model.get_parameter(name).equal(factor * cold[name]) for name in cold)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    found = dict(outcomes(tiny_model(root / "model", "qwen3_moe", **MOE)))
    found["in place"] = list(in_place(tiny_model(root / "dense", "qwen3", tie_word_embeddings=True)))
    (root / "outcomes.json").write_text(json.dumps(found))
