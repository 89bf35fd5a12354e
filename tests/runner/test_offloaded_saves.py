"""An offloaded trainer is saved from its copies on the host, while the engine has the GPUs."""

import gc
import threading
from unittest.mock import Mock

import pytest
import torch
from tests.support.families import example_model
from tests.support.samples import copied, made_up_samples
from tests.support.trainers import team, trainer_for
from torch.distributed.checkpoint import filesystem
from torch.multiprocessing.reductions import StorageWeakRef

from rollcall_runner.rl.progress import Progress
from rollcall_runner.rollout.placement import Offloading
from rollcall_runner.training.checkpoint_writer import PlannedSave
from rollcall_runner.training.checkpoints import Checkpoints

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("qwen3_moe", torch.bfloat16, {"optimizer": "cpu-adam"}),
        ("qwen3", torch.bfloat16, {}),
        ("qwen3", torch.float32, {}),
        ("qwen3", torch.bfloat16, {"lora": {"rank": 8, "alpha": 8}}),
        pytest.param("qwen3_5", torch.bfloat16, {}, marks=pytest.mark.long),
        pytest.param("glm4_moe", torch.bfloat16, {}, marks=pytest.mark.long),
    ],
)
def test_it_neither_waits_nor_moves_nor_copies_anything(tmp_path, monkeypatch, family, dtype, changes):
    folder, checkpoints = example_model(tmp_path / "model", family), Checkpoints(tmp_path / "saved", 1, "bf16")
    saving, loading = (trainer_for(folder, dtype, **changes) for _ in range(2))
    saving.update(made_up_samples((9, 30), (1.0, -0.5)))
    expected, may_write, write = copied(saving.weights()), threading.Event(), PlannedSave.write
    placement = Offloading(engine := Mock(), saving)
    placement.to_engine()
    engine.reset_mock()
    assert not any(each.untyped_storage().nbytes() for each in saving.policy.module.parameters())

    are_in_place, write_item = [], filesystem._write_item
    monkeypatch.setattr(PlannedSave, "write", lambda *given: may_write.wait(60) and write(*given))

    def watched(transforms, stream, data, *others):
        if isinstance(data, torch.Tensor) and data.nbytes > 1024:  # only storage that torch allocates can be resized
            are_in_place.append(not data.untyped_storage().resizable())
        return write_item(transforms, stream, data, *others)

    monkeypatch.setattr(filesystem, "_write_item", watched)
    progress = Progress(team(), saving, placement, checkpoints, Mock(text="", rows=[]), Mock(received=False))
    progress.complete_step(True, {})
    assert progress.save_if_due(is_last=False) == "go on" and not engine.mock_calls
    placement.to_trainer()
    may_write.set()
    later = made_up_samples((12, 5), (-1.0, 0.5))
    progress.try_update(later, False, [])
    placement.to_engine()
    progress.finish()
    assert are_in_place and (all(are_in_place) or (team().device.type == "cuda" and dtype == torch.float32))

    assert Checkpoints(tmp_path / "saved", 1, "bf16").restore(loading) == 1
    torch.testing.assert_close(copied(loading.weights()), expected, atol=0, rtol=0)
    loading.update(later, steps_done=1)
    torch.testing.assert_close(copied(loading.weights()), copied(saving.weights()), atol=0, rtol=0)


def test_the_hosts_copy_of_adams_state_is_let_go_before_the_next_is_made(model_folder, tmp_path):
    trainer, checkpoints = trainer_for(model_folder, torch.bfloat16), Checkpoints(tmp_path, 1, "bf16")
    states = [state for part in trainer.optimizer._adam.chained_optimizers for state in part.optimizer.state.values()]
    gc.disable()
    try:
        checkpoints.save(trainer, 1, in_background=True)
        copies = [StorageWeakRef(state["exp_avg"].untyped_storage()) for state in states]
        for state in states:
            state["exp_avg"] = state["exp_avg"].clone()  # as a reload does
        checkpoints.wait(until_whole=False)
        assert copies and all(each.expired() for each in copies)
    finally:
        gc.enable()
        checkpoints.wait()
