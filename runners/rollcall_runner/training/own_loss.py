"""Calls the user's own per-token loss, and words its failures."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rollcall.fit.user_loss import OFFERED, check_signature
from rollcall.fit.user_rewards import Signature
from rollcall.spec import UserError
from rollcall.spec.algorithms import Objective, OwnLoss


def try_own_loss(objective: Objective, device: torch.device) -> None:
    """Tries the loss on made-up tokens, before any model loads. Its module must have been imported."""
    if not (own := objective.own_loss):
        return
    check_signature(_loaded(own.name)[1], own.name, own.arguments, objective.has_reference)
    old = torch.linspace(-3, -0.1, 7, device=device)
    offered = {
        "logprobs": old.clone().requires_grad_(),
        "old_logprobs": old,
        "advantages": torch.tensor([1.0] * 3 + [-1.0] * 2 + [0.0] * 2, device=device),
        "rollout_logprobs": old - 0.01,
        "reference_logprobs": old + 0.05 if objective.has_reference else None,
        "entropy": (-old).requires_grad_(),
        "sequences": torch.tensor([0, 0, 0, 1, 1, 2, 2], device=device),
    }
    own_losses(objective, own, offered)


def asks_for(objective: Objective, parameter: str) -> bool:
    """Says whether the user's loss names a parameter. Some cost time to supply."""
    return objective.own_loss is not None and parameter in _names(_loaded(objective.own_loss.name)[1])


def own_losses(objective: Objective, own: OwnLoss, tensors: Mapping[str, torch.Tensor | None]) -> torch.Tensor:
    function, signature = _loaded(own.name)
    # It gets copies, since an edit in place would change the metrics and the terms that are added to its loss.
    offered = {name: each.clone() for name, each in tensors.items() if each is not None and name in _names(signature)}
    clips = {name: getattr(objective, name) for name in _names(signature) if name in OFFERED and name not in tensors}
    try:
        losses = function(**offered, **clips, **own.arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"{each.filename}:{each.lineno}" for each in frames if signature.place.startswith(each.filename)]
        place = lines[-1] if lines else signature.place
        raise UserError(f"{place}: the loss {own.name} raised {type(error).__name__}: {error}") from error
    owner, like = f"{signature.place}: the loss {own.name}", tensors["logprobs"]
    assert like is not None
    if not isinstance(losses, torch.Tensor) or losses.shape != like.shape:
        got = (
            f"a tensor of shape {list(losses.shape)}"
            if isinstance(losses, torch.Tensor)
            else f"a {type(losses).__name__}"
        )
        fix = "Return a tensor with each token's loss, shaped like `logprobs`; the job averages them."
        raise UserError(f"{owner} returned {got} for {len(like)} tokens. {fix}")
    if not losses.requires_grad:
        raise UserError(f"{owner} has no gradient. Compute it from `logprobs`, without `detach()` or `item()`.")
    return losses


def _names(signature: Signature) -> list[str]:
    return [*signature.positional, *signature.keyword_only]


@functools.cache
def _loaded(name: str) -> tuple[Callable[..., Any], Signature]:
    module, attribute = name.split(":")
    function = getattr(importlib.import_module(module), attribute)
    parameters = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    code = getattr(inspect.unwrap(function), "__code__", None)
    return function, Signature(
        f"{code.co_filename}:{code.co_firstlineno}" if code else str(sys.modules[module].__file__),
        [each.name for each in named],
        required=[each.name for each in named if each.default is each.empty],
        has_kwargs=any(each.kind is each.VAR_KEYWORD for each in parameters.values()),
    )
