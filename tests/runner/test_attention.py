"""Attention's passes against one dense mask, and shared prompts against samples that are trained apart."""

from types import SimpleNamespace

import pytest
import torch
from tests.support.models import tiny_model
from tests.support.samples import MOE, copied, made_up_samples, siblings, with_routes
from tests.support.trainers import trainer_for
from torch.nn.functional import scaled_dot_product_attention

from rollcall_runner.training.batches import MicroBatch
from rollcall_runner.training.context_parallel import own_part
from rollcall_runner.training.model import attention_passes
from rollcall_runner.training.model.attention import attend
from rollcall_runner.training.model.attention_passes import Pass, Runs

# the runs' lengths, the runs that follow each shared prompt, and the window
CASES = {
    "packed": ([1, 300, 7], [], None),
    "window": ([1, 530, 40, 41], [], 40),
    "shared": ([530, 70, 1, 200, 33, 1, 1, 90], [[2, 3, 4], [5, 6]], None),
}


def passes_and_mask(lengths, followers, window, device):
    runs, run_of = Runs.of(0, lengths, device), torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    passes = [Pass(runs, runs, True, window)]
    mask = (run_of[:, None] == run_of).tril().triu(1 - (window or len(run_of)))
    if followers:
        prompts = Runs.of(0, lengths[: len(followers)], device)
        readers = [sum(lengths[run] for run in its) for its in followers]
        passes.append(Pass(Runs.of(prompts.rows.stop, readers, device), prompts, False))
    for prompt, its in enumerate(followers):
        mask |= torch.isin(run_of, torch.tensor(its))[:, None] & (run_of == prompt)
    return passes, mask.to(device)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("device", "dtype", "size", "tolerance"),
    [
        ("cpu", torch.float32, 8, 1e-5),
        *(pytest.param("cuda", torch.bfloat16, size, 0.01, marks=pytest.mark.gpu) for size in (64, 128, 256)),
    ],
)
def test_outputs_and_gradients_are_those_of_a_dense_mask(case, device, dtype, size, tolerance):
    passes, mask = passes_and_mask(*CASES[case], torch.device(device))
    torch.manual_seed(0)
    *states, gradient = (torch.randn(len(mask), heads, size, device=device, dtype=dtype) for heads in (4, 2, 2, 4))

    def results(function, dtype):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in states]
        output = function(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, gradient.to(dtype))

    def dense(*inputs):
        by_head = (each.transpose(0, 1) for each in inputs)
        return scaled_dot_product_attention(*by_head, attn_mask=mask, enable_gqa=True).transpose(0, 1)

    for ours, exact in zip(
        results(lambda *its: attend(*its, passes), dtype), results(dense, torch.float64), strict=True
    ):
        errors, norms = (each.flatten(1).norm(dim=1) for each in (ours - exact, exact))
        assert errors.norm() < tolerance * norms.norm()
        assert (errors < 5 * tolerance * (norms + norms.mean())).all()  # no single token is off


def test_torchs_flash_kernels_take_our_arguments(monkeypatch):
    """Meta tensors go through the operators' schemas and shapes, without a GPU."""
    monkeypatch.setattr(attention_passes, "has_flash", lambda like: True)
    passes, mask = passes_and_mask(*CASES["shared"], torch.device("meta"))
    states = [torch.empty(len(mask), heads, 64, device="meta").bfloat16().requires_grad_() for heads in (4, 2, 2)]
    attend(*states, passes).sum().backward()
    assert [each.grad.shape for each in states] == [each.shape for each in states]


@pytest.mark.parametrize(("keeps_whole", "rows"), [(False, [10, 10, 10, 11]), (True, [2, 0, 39, 0])])
def test_context_parallel_ranks_weigh_each_token_once(keeps_whole, rows):
    def group(size, rank=0):
        return SimpleNamespace(size=lambda: size, rank=lambda: rank)

    batch = MicroBatch.of(made_up_samples((3, 58), (1.0, -1.0)), torch.device("cpu"), multiple=4)
    batch.weights = torch.ones(41)
    layouts = [SimpleNamespace(tp=group(1), cp=group(4, rank)) for rank in range(4)]
    parts = [own_part(batch, groups, [2, 39] if keeps_whole else None) for groups in layouts]
    assert [int(part.weights.sum()) for part in parts] == rows
    assert torch.cat([part.rows for part in parts if not part.is_filler]).equal(batch.rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 0.05, marks=pytest.mark.gpu)]
)
def test_sharing_changes_no_loss_or_gradient(tmp_path, dtype, tolerance):
    """One sibling's prompt was routed otherwise, so it must not read the others'."""
    batch = with_routes(siblings(140, (1, 9, 30, 12)) + made_up_samples((9,), (1.0,)) + siblings(seed=2))
    batch[1].routes[3] = (batch[1].routes[3] + 1) % 8
    folder, settings = tiny_model(tmp_path, "qwen3_moe", **MOE), {"algorithm": "gspo", "kl_coef": 0.1}
    shared, apart = (trainer_for(folder, dtype, recompute=recompute, **settings) for recompute in (True, False))
    apart.policy.longest_shared = 0
    assert len(apart.pack(batch).tokens) - len(shared.pack(batch).tokens) == 2 * 128 + 2 * 64
    ours, theirs = shared.update(batch), apart.update(batch)
    for key in ("train/loss", "train/logprob_mean", "train/grad_norm"):
        assert ours[key] == pytest.approx(theirs[key], rel=tolerance), key
    expected = copied(apart.gradients())
    for name, gradient in copied(shared.gradients()).items():
        assert (gradient - expected[name]).norm() <= tolerance * expected[name].norm(), name
