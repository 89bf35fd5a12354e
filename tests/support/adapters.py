"""LoRA written by hand onto a model of transformers, and a PEFT adapter's files read without PEFT."""

import json

import torch
from safetensors.torch import load_file
from tests.support.samples import reference_logprobs, reference_model

LORA = {"rank": 6, "alpha": 10}  # a grouped GEMM needs this rank padded, and bf16 cannot hold the scale
SCALE = LORA["alpha"] / LORA["rank"]


def adapted_model(folder, factors, scale=SCALE):
    """Returns the frozen model with these factors beside its blocks' linear layers, and the factors as leaves."""
    model, leaves = reference_model(folder).requires_grad_(False), {}

    def pair(owner, shares_with=None):
        for letter in "AB":
            name = f"{owner}.lora_{letter}.weight"
            leaves[name] = factors[name].float().clone().requires_grad_()
        if shares_with:
            leaves[f"{owner}.lora_A.weight"] = leaves[f"{shares_with}.lora_A.weight"]
        return leaves[f"{owner}.lora_A.weight"], leaves[f"{owner}.lora_B.weight"]

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name and not name.endswith("shared_expert_gate"):
            a, b = pair(name)
            module.register_forward_hook(lambda _, given, output, a=a, b=b: output + scale * given[0] @ a.T @ b.T)
        elif name.endswith(".experts"):
            gates, downs = [], []
            for each in (f"{name}.{number}" for number in range(len(module.down_proj))):
                both = pair(f"{each}.gate_proj"), pair(f"{each}.up_proj", shares_with=f"{each}.gate_proj")
                gates.append(torch.cat([b @ a for a, b in both]))
                a, b = pair(f"{each}.down_proj")
                downs.append(b @ a)
            for stack, updates in (("gate_up_proj", gates), ("down_proj", downs)):
                setattr(module, stack, module._parameters.pop(stack) + scale * torch.stack(updates))
    return model, leaves


def adapted_pass(folder, factors, batch, scale=SCALE):
    """Gives on-policy GRPO's log-probs, and the factors' gradients."""
    model, leaves = adapted_model(folder, factors, scale)
    logprobs = [reference_logprobs(model, each) for each in batch]
    gain = sum(each.advantage * its.sum() for each, its in zip(batch, logprobs, strict=True))
    (-gain / sum(map(len, logprobs))).backward()
    return torch.cat(logprobs).detach(), {name: leaf.grad for name, leaf in leaves.items()}


def read_adapter(folder):
    """Gives the factors, each expert's on their own, and the scale."""
    config, factors = json.loads((folder / "adapter_config.json").read_text()), {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        owner, factor, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        if not owner.endswith(("experts", "experts.base_layer")):
            assert owner.rpartition(".")[2] in config["target_modules"]
            factors[f"{owner}.{factor}.weight"] = tensor
            continue
        projections = ["gate_proj", "up_proj"] if owner.endswith("base_layer") else ["down_proj"]
        if factor == "lora_A":
            experts = [[each] * len(projections) for each in tensor.split(config["r"])]
        else:
            experts = [each.chunk(len(projections)) for each in tensor.unflatten(1, (config["r"], -1)).unbind(2)]
        for number, its in enumerate(experts):
            for projection, each in zip(projections, its, strict=True):
                factors[f"{owner.removesuffix('.base_layer')}.{number}.{projection}.{factor}.weight"] = each
    return factors, config["lora_alpha"] / config["r"]


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
