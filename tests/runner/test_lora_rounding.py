"""An update far below bf16's resolution reaches the engine and the trainer's own forward pass, in full on average."""

import numpy as np
import pytest
import torch
from tests.support.adapters import LORA, SCALE
from tests.support.models import tiny_model
from tests.support.samples import copied, made_up_samples
from tests.support.trainers import trainer_for

from rollcall_runner.models.adapter_files import factor_name, is_adapted
from rollcall_runner.models.dither import dither_keys, to_bf16


def share(arrived, update):
    return float((arrived * update).sum() / update.square().sum())


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    """Gives a trainer after one small update, and the weights that it sent before."""
    folder = tiny_model(tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=512)
    trainer = trainer_for(folder, torch.bfloat16, lora=LORA, lr=1e-4, logp="native")
    before = copied(trainer.weights())
    torch.testing.assert_close(before, copied(trainer_for(folder, torch.bfloat16).weights()), atol=0, rtol=0)
    trainer.update(made_up_samples((9, 12), (1.0, -1.0)))
    return trainer, before


@pytest.mark.slow
def test_the_engines_weights_have_the_update_that_rounding_to_the_nearest_loses(updated):
    trainer, before = updated
    factors, after = copied(trainer.adapters()), copied(trainer.weights())
    names = list(filter(is_adapted, before))
    pairs = ([factors[factor_name(name, letter)].double() for letter in "BA"] for name in names)
    update = torch.cat([SCALE * (b @ a).flatten() for b, a in pairs])
    frozen, sent = (torch.cat([each[name].double().flatten() for name in names]) for each in (before, after))
    assert share(sent - frozen, update) == pytest.approx(1, abs=0.03)
    assert share((frozen + update).bfloat16() - frozen, update) < 0.2
    assert ((sent - frozen - update).abs() <= (frozen + update).abs() * 2**-7).all()
    assert all(after[name].equal(tensor) for name, tensor in before.items() if name not in names)


@pytest.mark.slow
def test_the_trainers_layer_has_the_update_that_adding_to_a_rounded_output_loses(updated):
    trainer, _ = updated
    layer = trainer.policy.module.decoder.layers[1].mlp.linear_fc2
    inputs = torch.randn(2048, 1, 512, generator=torch.Generator().manual_seed(0)).to(layer.weight)
    with torch.no_grad():
        update = SCALE * inputs.double() @ layer.lora_A.double().T @ layer.lora_B.double().T
        with trainer.policy.lora.switched_off():
            frozen = layer(inputs)[0]
        assert share(layer(inputs)[0].double() - frozen, update) == pytest.approx(1, abs=0.05)
    assert share((frozen + update.bfloat16()).double() - frozen, update) < 0.2


@pytest.mark.parametrize("value", [1.0, -1.0, 2 - 2**-7, 2.0**-100])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_rounding_keeps_the_mean_with_the_spread_of_independent_draws(value, fraction):
    step = np.sign(value) * 2.0 ** (np.floor(np.log2(abs(value))) - 7)
    exact = np.full((512, 512), value + fraction * step, np.float32)
    bits = to_bf16(exact, *dither_keys("weight", range(512), range(512)))
    went_up = ((bits.astype(np.uint32) << 16).view(np.float32) - np.float64(value)) / step
    assert set(np.unique(went_up)) <= {0, 1}
    deviation = (fraction * (1 - fraction)) ** 0.5
    assert abs(went_up.mean() - fraction) <= 4 * deviation / 512
    assert all(went_up.mean(axis).std() <= 1.3 * deviation / 512**0.5 for axis in (0, 1))
