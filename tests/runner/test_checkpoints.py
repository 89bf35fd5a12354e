import io
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import threading
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tests.support.samples import copied, made_up_samples
from tests.support.trainers import team, trainer_for
from torch.distributed.checkpoint import filesystem

from rollcall.spec import RunFolder, UserError
from rollcall.spec.claims import CLAIM_VARIABLE, Superseded
from rollcall.spec.kept_steps import best_step
from rollcall.spec.manifest import checksum, file_entry
from rollcall_runner.rl.progress import Progress
from rollcall_runner.runtime.errors import JobError
from rollcall_runner.telemetry.metrics import MetricsFile
from rollcall_runner.training.checkpoint_files import newest_whole
from rollcall_runner.training.checkpoint_shards import boxes
from rollcall_runner.training.checkpoint_writer import PlannedSave, _Planner, on_host
from rollcall_runner.training.checkpoints import Checkpoints

pytestmark = pytest.mark.slow
(RELEASED,) = (Path(__file__).parents[1] / "formats/0.1/runs").glob("*/checkpoints/step-000002")


@pytest.fixture(scope="module")
def trainer(model_folder):
    return trainer_for(model_folder)


@pytest.fixture(scope="module")
def two_saved(trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    checkpoints = Checkpoints(folder, 1, "fp32")
    for done in (1, 2):
        checkpoints.save(trainer, done, '{"step": 0}\n')
    return folder


@pytest.fixture
def folder(two_saved, tmp_path):
    return shutil.copytree(two_saved, tmp_path / "it's checkpoints")


def zero_the_middle(path):
    """Zeroes the first bytes past the middle that are not zero already, as those of Adam's fresh moments are."""
    data = path.read_bytes()
    start, count = len(data) - len(data[len(data) // 2 :].lstrip(b"\0")), min(512, len(data) // 4)
    path.write_bytes((data[:start] + bytes(count) + data[start + count :])[: len(data)])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("harm", [zero_the_middle, Path.unlink, lambda path: path.write_text("[]")])
def test_harm_to_any_file_leads_to_the_checkpoint_before(folder, harm):
    files = list((folder / "step-000002").iterdir())
    assert len(files) >= 5
    for path in files:
        whole = path.read_bytes()
        assert newest_whole(folder, team()).steps_done == 2
        harm(path)
        assert newest_whole(folder, team()).steps_done == 1, path
        path.write_bytes(whole)


def test_a_changed_number_in_the_progress_is_damage_too(folder):
    path = folder / "step-000002/progress.json"
    whole = json.loads(path.read_text())
    for change in ({"version": 1}, {"version": 4}, {"precision": "bf16"}):
        path.write_text(json.dumps(whole | change))
        assert newest_whole(folder, team()).steps_done == 1
    path.write_text(json.dumps(whole | {"version": 4, "checksum": checksum(whole | {"version": 4})}))
    with pytest.raises(UserError, match="newer than this Rollcall"):
        newest_whole(folder, team())


def test_the_only_good_checkpoint_outlives_damaged_ones(folder, trainer):
    zero_the_middle(folder / "step-000002/.metadata")
    shutil.copytree(folder / "step-000002", folder / "step-000009")
    (folder / "hf-earlier-1").mkdir()
    checkpoints = Checkpoints(folder, 1, "fp32")
    assert checkpoints.restore(trainer) == 1
    checkpoints.save(trainer, 3)
    assert names(folder) == ["hf-earlier-1", "step-000001", "step-000003", "step-000009"]
    checkpoints.save(trainer, 9)
    assert names(folder) == ["hf-earlier-1", "step-000003", "step-000009"]
    assert newest_whole(folder, team()).steps_done == 9


def test_with_none_whole_the_job_stops_and_its_advice_keeps_the_files(folder):
    for path in folder.glob("*/__0_0.distcp"):
        zero_the_middle(path)
    with pytest.raises(UserError, match=r"step-000001 is damaged \(__0_0.distcp: its checksum differs") as raised:
        newest_whole(folder, team())
    subprocess.run(re.search("`(.*)`", str(raised.value))[1], shell=True, check=True)
    assert newest_whole(folder, team()) is None
    assert names(Path(f"{folder}-damaged")) == ["step-000001", "step-000002"]


def test_damage_shows_in_a_checkpoint_of_the_first_release_too(tmp_path):
    shutil.copytree(RELEASED, tmp_path / RELEASED.name)
    assert newest_whole(tmp_path, team()).steps_done == 2
    zero_the_middle(tmp_path / RELEASED.name / "__0_0.distcp")
    with pytest.raises(UserError, match=r"is damaged \(__0_0.distcp"):
        newest_whole(tmp_path, team())


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def reseal(checkpoint):
    progress = json.loads((checkpoint / "progress.json").read_text())
    progress["files"] = {name: file_entry(checkpoint / name) for name in progress["files"]}
    (checkpoint / "progress.json").write_text(json.dumps(progress | {"checksum": checksum(progress)}))


@pytest.mark.parametrize("piece", ["common_state", "_extra_state"])
def test_a_pickle_in_a_checkpoint_runs_no_code(folder, trainer, tmp_path, monkeypatch, piece):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    newest, trap, saved = folder / "step-000002", MakesAFolder(tmp_path / "ran"), io.BytesIO()
    torch.save([trap], saved)
    (newest / "trap.distcp").write_bytes(saved.getvalue())
    metadata = pickle.loads((newest / ".metadata").read_bytes())
    place = next(place for index, place in metadata.storage_data.items() if piece in index.fqn)
    place.relative_path, place.offset, place.length = "trap.distcp", 0, len(saved.getvalue())
    (newest / ".metadata").write_bytes(pickle.dumps(metadata))
    reseal(newest)
    found = newest_whole(folder, team())
    with pytest.raises(UserError, match="a pickle of more than tensors and plain values"):
        Checkpoints(folder, 1, "fp32").restore(trainer, found)

    (newest / ".metadata").write_bytes(pickle.dumps(trap))
    reseal(newest)
    assert newest_whole(folder, team()).steps_done == 1
    with pytest.raises(UserError, match="cannot be loaded"):  # as if it were swapped after the check
        Checkpoints(folder, 1, "fp32").restore(trainer, found)
    assert not trap.path.exists()


def test_a_save_is_due_by_steps_or_by_the_clock_unless_none_is_wanted(tmp_path, monkeypatch):
    default, hourly, never = (Checkpoints(tmp_path, n, "fp32", m) for n, m in ((50, None), (50, 60), (0, 1)))
    now = time.monotonic()

    def due(minutes, steps_done):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now + 60 * minutes)
            return [each.is_due(steps_done) for each in (default, hourly, never)]

    assert [due(29, 7), due(31, 7), due(61, 7)] == [[False] * 3, [True, False, False], [True, True, False]]
    assert due(0, 100) == [True, True, False]


def test_an_attempt_that_has_lost_its_claim_changes_nothing(folder, trainer, monkeypatch):
    run = RunFolder(folder.parent)
    monkeypatch.setenv(CLAIM_VARIABLE, "1.older")
    for write in (lambda: Checkpoints(folder, 1, "fp32").save(trainer, 3), lambda: MetricsFile(run, run.metrics, 0)):
        with pytest.raises(Superseded):
            write()
    assert names(folder) == ["step-000001", "step-000002"] and not run.metrics.exists()


def test_only_intact_rows_of_earlier_steps_are_kept(tmp_path):
    run = RunFolder(tmp_path)
    lines = [b'{"step": 1}', b'{"step": 0}', b"\0\xff", b"[]", b'{"step": 2, "a": "x"}', b'{"step": 1}', b'{"step": 3}']
    run.metrics.write_bytes(b"\n".join(lines))
    assert MetricsFile(run, run.metrics, 3).rows == run.read_metrics() == [{"step": 0}, {"step": 1}]


def test_a_checkpoint_of_version_2_loads_though_it_names_adams_class(model_folder, tmp_path, monkeypatch):
    saving = trainer_for(model_folder)
    for group in saving.optimizer._adam.param_groups:
        group["cpu_optimizer_cls"] = torch.optim.AdamW
    former = saving.sharded_state(as_formerly=True)
    monkeypatch.setattr(saving, "sharded_state", lambda: former)
    monkeypatch.setattr("rollcall_runner.training.checkpoints.CHECKPOINT_VERSION", 2)
    Checkpoints(tmp_path, 1, "fp32").save(saving, 1)
    assert any(b"AdamW" in file.read_bytes() for file in tmp_path.glob("*/*.distcp"))
    assert Checkpoints(tmp_path, 1, "fp32").restore(trainer_for(model_folder)) == 1


def test_boxes_cover_a_run_of_elements_in_order():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 3))]
        whole = torch.arange(torch.Size(shape).numel()).view(shape)
        start, stop = sorted(chance.randint(0, whole.numel()) for _ in range(2))
        cuts = [whole[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes(shape, start, stop)]
        assert [n for cut in cuts for n in cut.flatten().tolist()] == list(range(start, stop))
        assert len(cuts) < 2 * len(shape)


def test_the_state_moves_between_the_hosts_adam_and_the_devices(model_folder, tmp_path):
    saving, loading = (trainer_for(model_folder, torch.bfloat16, optimizer=name) for name in ("cpu-adam", "adam"))
    saving.update(made_up_samples((9, 30), (1.0, -0.5)))
    Checkpoints(tmp_path, 1, "bf16").save(saving, 1)
    Checkpoints(tmp_path, 1, "bf16").restore(loading)
    for each in (saving, loading):
        each.update(made_up_samples((12, 5), (-1.0, 0.5)))
    torch.testing.assert_close(copied(loading.weights()), copied(saving.weights()), atol=0, rtol=0)


@pytest.mark.parametrize(("keep", "kept"), [(1, [2, 5]), (3, [2, 3, 4, 5])])
def test_the_newest_checkpoints_stay_with_the_best(model_folder, tmp_path, keep, kept):
    rows = [{"step": step, "eval/reward_mean": score} for step, score in enumerate([0.1, 0.5, None, 0.5, 0.2])]
    trainer, checkpoints = trainer_for(model_folder), Checkpoints(tmp_path, 1, "fp32", keep=keep)
    for step in range(1, 6):
        checkpoints.save(trainer, step, best=best_step(rows[:step]))
    assert [path.name for path in sorted(tmp_path.iterdir())] == [f"step-{step:06}" for step in kept]


def test_a_save_in_the_background_holds_the_weights_of_its_step(model_folder, tmp_path, monkeypatch):
    saving, loading, checkpoints = *(trainer_for(model_folder) for _ in range(2)), Checkpoints(tmp_path, 1, "fp32")
    saving.update(made_up_samples((9, 30), (1.0, -0.5)))
    expected, may_write, write = copied(saving.weights()), threading.Event(), PlannedSave.write
    monkeypatch.setattr(PlannedSave, "write", lambda *given: may_write.wait(60) and write(*given))
    progress = Progress(team(), saving, Mock(), checkpoints, Mock(text="", rows=[]), Mock(received=False))
    progress.complete_step(True, {})
    assert progress.save_if_due(is_last=False) == "go on" and not list(tmp_path.glob("step-*"))
    threading.Timer(0.3, may_write.set).start()
    saving.update = lambda *_: [parameter.data.zero_() for parameter in saving.policy.module.parameters()] and {}
    progress.try_update([], True, [])
    progress.finish()
    assert Checkpoints(tmp_path, 1, "fp32").restore(loading) == 1
    torch.testing.assert_close(copied(loading.weights()), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("spare", "goes_on"), [(2**30, True), (2**10, False)])
def test_with_room_for_a_copy_training_does_not_wait_for_a_save(model_folder, tmp_path, monkeypatch, spare, goes_on):
    saving, loading, samples = *(trainer_for(model_folder) for _ in range(2)), made_up_samples((9, 30), (1.0, -0.5))
    saving.update(samples)
    may_write, write, checkpoints = threading.Event(), PlannedSave.write, Checkpoints(tmp_path, 1, "fp32", spare=spare)
    monkeypatch.setattr(PlannedSave, "write", lambda *given: may_write.wait(60) and write(*given))
    before = copied(saving.weights())
    checkpoints.save(saving, 1, in_background=True)
    if not goes_on:
        threading.Timer(0.3, may_write.set).start()
    checkpoints.wait(until_whole=False)
    assert may_write.is_set() != goes_on
    weight_bytes = sum(each.nbytes for each in before.values())
    assert checkpoints.held_bytes() >= 3 * weight_bytes if goes_on else checkpoints.held_bytes() == 0
    saving.update(samples)
    may_write.set()
    checkpoints.wait()
    assert checkpoints.held_bytes() == 0
    assert Checkpoints(tmp_path, 1, "fp32").restore(loading) == 1
    torch.testing.assert_close(copied(loading.weights()), before, atol=0, rtol=0)
    loading.update(samples)  # This is the same update only if Adam's state is that of the save too.
    ours, theirs = copied(loading.weights()), copied(saving.weights())
    assert all((ours[name] - theirs[name]).norm() <= 0.01 * (theirs[name] - before[name]).norm() for name in before)


@pytest.mark.parametrize("shape", [(), (0, 3), (4,), (7, 5)])
def test_a_copy_reaches_the_host_in_pieces(monkeypatch, shape):
    monkeypatch.setattr("rollcall_runner.training.checkpoint_writer._PIECE_BYTES", 8)
    tensor = torch.randn(shape, device=team().device).bfloat16()
    assert on_host(tensor).equal(tensor.cpu())


def test_a_thread_that_reads_a_copy_selects_no_other_gpu(monkeypatch):
    planner, selected = _Planner(flatten_state_dict=False), []
    planner.stream = Mock(device="cuda:3")
    # A new thread is on the first GPU, and selecting a stream there would make a context of half a GiB.
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda *_, **__: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Mock(device=device or "cuda:0"))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: selected.append(stream.device))
    monkeypatch.setattr("rollcall_runner.training.checkpoint_writer.on_host", Mock())
    planner.transform_object(None, torch.empty(4, device="meta"))
    assert set(selected) == {"cuda:3"}


def test_a_failure_in_the_background_is_raised_and_leaves_nothing(trainer, tmp_path, monkeypatch):
    checkpoints, write = Checkpoints(tmp_path, 1, "fp32"), filesystem._write_files_from_queue

    def lose_a_file(*arguments, **options):
        """Only the writer's second thread passes its arguments by position."""
        if options:
            options["file_queue"].get()  # as if that thread had taken it, and died
            write(**options)

    monkeypatch.setattr(filesystem, "_write_files_from_queue", lose_a_file)
    checkpoints.save(trainer, 1, in_background=True)
    with pytest.raises(JobError, match="could not be saved"):
        checkpoints.wait(until_whole=False)
    assert not list(tmp_path.iterdir())


def test_a_save_holds_only_a_few_files_tensors_on_the_host(trainer, tmp_path, monkeypatch):
    sizes, held, peaks, write = [], {}, [], filesystem._write_item

    def watched(transforms, stream, data, item, *others):
        if isinstance(data, torch.Tensor):
            sizes.append(data.nbytes)
            held[item.index] = data.nbytes
            weakref.finalize(data, held.pop, item.index)
            peaks.append(sum(held.copy().values()))
        return write(transforms, stream, data, item, *others)

    monkeypatch.setattr(filesystem, "_write_item", watched)
    monkeypatch.setattr("rollcall_runner.training.checkpoint_writer.CHECKPOINT_FILE_BYTES", 2**15)
    expected = copied(trainer.weights())
    Checkpoints(tmp_path, 1, "fp32").save(trainer, 1)
    assert max(peaks) <= 2 * (max(2**15, *sizes) + max(sizes)) < sum(sizes) / 2
    assert Checkpoints(tmp_path, 1, "fp32").restore(trainer) == 1
    torch.testing.assert_close(copied(trainer.weights()), expected, atol=0, rtol=0)
