"""Answers of Slurm's commands that once ended in a traceback or a misreading."""

import pytest

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site


def test_a_name_that_looks_like_a_row_is_only_a_name(monkeypatch):
    monkeypatch.setattr(slurm, "ask", lambda *_: "rollcall-ab|0|7|FAILED|1:00|x|N/A|9|RUNNING|5:00|None\n")
    assert slurm.queue([0]) == [slurm.Queued("rollcall-ab|0|7|FAILED|1:00|x", 0, "9", "RUNNING", "5:00", "None")]


@pytest.mark.parametrize(("stated", "size"), [("4001\r", 4001), ("4001 (site limit)", 4001), ("(null)", 1001)])
def test_words_beside_the_array_size(monkeypatch, stated, size):
    monkeypatch.setattr(slurm, "ask", lambda *_: f"MaxArraySize = {stated}\n")
    assert Site(ask=True).array_size == size


@pytest.mark.parametrize(
    ("command", "answer"),
    [("sinfo", "a|{0}|1|1:00|gpu:1\nb|1|1|{0}:00|gpu:{0}"), ("node", "CPUTot={0} RealMemory=1 Partitions=a")],
)
def test_a_number_of_any_length(target, command, answer):
    target("slurm").check(command, answer.format("9" * 5000).encode())
