"""A local batch that starts while its state is being read is never taken for gone."""

from unittest.mock import Mock

import pytest

from rollcall.cluster.host.processes import host_name
from rollcall.cluster.state import batch_views


@pytest.mark.parametrize("starts_after_look", [1, 2, 3])
def test_a_batch_that_starts_just_after_a_look_at_the_processes(monkeypatch, starts_after_look):
    looks = []

    def batches_in_use():
        looks.append(True)
        return {"batch"} if len(looks) > starts_after_look else set()

    claim = Mock(executor="local", after=None, submitter={"host": host_name()})
    claim.folder.name = "batch"
    claim.folder.receipt = lambda: {"void": False} if len(looks) >= starts_after_look else None
    monkeypatch.setattr(batch_views, "_batches_in_use", batches_in_use)
    monkeypatch.setattr(batch_views, "is_alive", lambda _: True)
    view = batch_views.look_at(None, {claim: [0]})[claim]
    assert view.submitting or view.holds_local_jobs()
