"""`checkpoint-2` holds a checkpoint of format version 2, of 0.1's model, and the weights that its next update gave."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_it_resumes_to_the_weights_that_it_led_to():
    import torch
    from safetensors.torch import load_file
    from tests.support.samples import copied, made_up_samples
    from tests.support.trainers import trainer_for

    from rollcall_runner.training.checkpoints import Checkpoints

    trainer, folder = trainer_for(HERE / "0.1/model"), HERE / "checkpoint-2"
    assert Checkpoints(folder, 1, "fp32").restore(trainer) == 1
    trainer.update(made_up_samples((12, 5), (-1.0, 0.5)))
    torch.testing.assert_close(copied(trainer.weights()), load_file(folder / "next.safetensors"), atol=1e-5, rtol=0)
