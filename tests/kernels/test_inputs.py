"""A wrong call gets a message, never a number."""

import pytest
import torch

from rollcall_kernels import UnsupportedInput, backend_for, linear_grpo_loss, linear_logp

GOOD = {"hidden": torch.ones(2, 3, 8), "lm_head_weight": torch.ones(5, 8), "target_ids": torch.ones(2, 3).long()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.ones(2, 3, 7)}, r"they are \[2, 3, 7\] and \[5, 8\]"),
        ({"lm_head_weight": torch.ones(8)}, r"lm_head_weight \[V, D\]"),
        ({"lm_head_weight": torch.ones(0, 8)}, "no rows"),
        ({"lm_head_weight": torch.ones(5, 8, device="meta")}, "lm_head_weight is on meta"),
        ({"target_ids": torch.ones(3, 2).long()}, r"target_ids must have shape \[2, 3\], not \[3, 2\]"),
        ({"target_ids": torch.ones(2, 3)}, "must be integers"),
        ({"target_ids": torch.full((2, 3), 5)}, "One is 5"),
        ({"target_ids": torch.full((2, 3), -1)}, "One is -1"),
        ({"target_ids": torch.full((2, 3), 2**32 + 1)}, "One is 4294967297"),
        ({"target_ids": torch.full((2, 3), 4), "global_vocab_size": 4}, "One is 4"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[5\]"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": float("nan")}, "temperature must be positive"),
        ({"vocab_start_index": 5}, "pass the tp_group"),
        ({"global_vocab_size": 10}, "pass the tp_group"),
        ({"mode": "quick"}, "mode must be"),
        ({"memory_budget": -1}, "number of bytes"),
        ({"main_grad": torch.ones(8, 5)}, "main_grad must have shape"),
        ({"main_grad": torch.ones(5, 8).half()}, "main_grad must be contiguous, and float32"),
    ],
)
def test_mistakes_are_named_and_are_no_reason_to_fall_back(change, message):
    with pytest.raises(ValueError, match=message) as raised:
        linear_logp(**GOOD | change)
    assert not isinstance(raised.value, UnsupportedInput)


@pytest.mark.parametrize(("hidden", "weight"), [(torch.float64,) * 2, (torch.bfloat16, torch.float32), ("meta",) * 2])
def test_what_no_back_end_takes(hidden, weight):
    tensors = GOOD["hidden"].to(hidden), GOOD["lm_head_weight"].to(weight)
    with pytest.raises(UnsupportedInput):
        linear_logp(*tensors, GOOD["target_ids"])
    with pytest.raises(UnsupportedInput):
        backend_for(*tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"advantages": torch.ones(2, 1)}, "advantages must have shape"), ({"clip_low": -0.2}, "must be ≥ 0")],
)
def test_mistakes_in_the_loss(change, message):
    with pytest.raises(ValueError, match=message):
        linear_grpo_loss(**GOOD | {"advantages": torch.ones(2, 3), "token_weights": torch.ones(2, 3)} | change)
