"""An attempt that freezes just after it has checked its claim changes nothing of the attempt that takes over."""

import pytest

from rollcall.spec import RunFolder, claims, discard, write_atomically
from rollcall_runner.telemetry.metrics import MetricsFile
from rollcall_runner.training.atomic_folder import remove_folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv(claims.CLAIM_VARIABLE, "1.older")
    monkeypatch.setattr(claims, "holds_claim", lambda folder, name: True)
    return RunFolder(tmp_path)


def freeze_after_next_check(monkeypatch, path):
    def holds_claim(folder, name):
        monkeypatch.setattr(claims, "holds_claim", lambda folder, name: False)
        claims.fence_off_predecessors(folder, lambda: None)
        path.unlink()
        path.write_text("newer")
        return True

    monkeypatch.setattr(claims, "holds_claim", holds_claim)


@pytest.mark.parametrize("change", [discard, lambda path: write_atomically(path, "late")])
def test_it_neither_replaces_nor_removes_a_file(run, monkeypatch, change):
    run.result.write_text("older")
    with pytest.raises(claims.Superseded), claims.claimed(run):
        freeze_after_next_check(monkeypatch, run.result)
        change(run.result)
    assert [path.read_text() for path in run.root.iterdir()] == ["newer"]


def test_it_appends_no_step(run, monkeypatch):
    metrics = MetricsFile(run, run.metrics, 0)
    metrics.add(0, {})
    freeze_after_next_check(monkeypatch, run.metrics)
    metrics.append_newest()
    assert run.metrics.read_text() == "newer"


def test_it_removes_no_checkpoint(run, monkeypatch):
    (piece := run.checkpoints / "step-000001/piece").parent.mkdir(parents=True)
    piece.write_text("older")
    freeze_after_next_check(monkeypatch, piece)
    with pytest.raises(claims.Superseded):
        remove_folder(piece.parent)
    assert piece.read_text() == "newer"


def test_its_unpublished_checkpoint_is_removed(run):
    for name in (".0123abcd.partial", "step-000001"):
        (run.checkpoints / name / "piece").mkdir(parents=True)
    claims.fence_off_predecessors(run, lambda: None)
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000001"]
