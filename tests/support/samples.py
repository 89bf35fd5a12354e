"""Made-up samples, and what transformers computes for them."""

import dataclasses
import inspect
import random

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rollcall_runner.training.sample import Sample, Span

MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def made_up_samples(lengths=(3, 5, 40, 200), advantages=(1.0, -0.5, 0.7, -1.2)):
    rng = random.Random(0)
    made = []
    for length, advantage in zip(lengths, advantages, strict=True):
        ids, cut = [rng.randrange(260) for _ in range(length)], max(1, length // 3)
        made.append(Sample.of_reply(ids[:cut], ids[cut:], [-5.0] * (length - cut), advantage))
    return made


def siblings(prompt_length=70, replies=(1, 9, 30), seed=1):
    """Gives samples of one prompt. The last has two turns, with an environment's tokens between them."""
    rng = random.Random(seed)
    prompt, made = rng.choices(range(260), k=prompt_length), []
    for length in replies:
        made.append(Sample.of_reply(prompt, rng.choices(range(260), k=length), [-5.0] * length, rng.uniform(-1, 1)))
    made[-1].generated, made[-1].logprobs = [Span(0, 2), Span(5, length)], [-5.0] * (length - 3)
    return made


def with_routes(samples, blocks=4):
    """Routes each token by its id and position, so that siblings' prompts are routed alike."""
    table = torch.rand(997, blocks, 8, generator=torch.Generator().manual_seed(0)).topk(2).indices.to(torch.uint8)
    inputs = [torch.tensor(each.prompt_ids + each.response_ids[:-1]) for each in samples]
    routes = [table[(ids + torch.arange(len(ids))) % len(table)] for ids in inputs]
    return [dataclasses.replace(each, routes=its) for each, its in zip(samples, routes, strict=True)]


def reference_model(folder):
    config = (folder / "config.json").read_text()
    options = {"experts_implementation": "eager"} if "num_experts_per_tok" in config else {}
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, **options)
    module = inspect.getmodule(model)
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):  # their fast kernels would need a GPU
        if hasattr(module, name):
            setattr(module, name, inspect.unwrap(getattr(module, name)))
    return model


def reference_distributions(model, sample, temperature=1.0):
    ids = torch.tensor(sample.prompt_ids + sample.response_ids[:-1])
    return (model(ids[None]).logits[0, len(sample.prompt_ids) - 1 :] / temperature).log_softmax(-1)


def reference_logprobs(model, sample, temperature=1.0):
    targets = sample.response_ids
    return reference_distributions(model, sample, temperature)[range(len(targets)), targets][sample.generated_positions]


def as_in_a_checkpoint(model, of=lambda parameter: parameter.data):
    """transformers stacks the experts in memory."""
    tensors = {}
    for name, parameter in model.named_parameters():
        prefix, _, kind = name.rpartition(".")
        if ".visual." in name:
            continue
        if kind == "gate_up_proj":
            for number, both in enumerate(of(parameter)):
                gate, up = both.chunk(2)
                tensors |= {f"{prefix}.{number}.gate_proj.weight": gate, f"{prefix}.{number}.up_proj.weight": up}
        elif kind == "down_proj":
            tensors |= {f"{prefix}.{number}.down_proj.weight": down for number, down in enumerate(of(parameter))}
        else:
            tensors[name] = of(parameter)
    return tensors


def reference_pass(model, batch, temperature=1.0):
    """On-policy GRPO's log-probs and gradients."""
    logprobs = [reference_logprobs(model, each, temperature) for each in batch]
    tokens = sum(map(len, logprobs))
    (-sum(each.advantage * its.sum() for each, its in zip(batch, logprobs, strict=True)) / tokens).backward()
    return torch.cat(logprobs).detach(), as_in_a_checkpoint(model, lambda parameter: parameter.grad)


def copied(tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors}
