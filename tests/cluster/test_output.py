"""What the commands print of logs and of users' text."""

import io
import random
import sys
import tracemalloc

import pytest
from tests.support.runs import KERNEL_GATE, PROVENANCE, kernel_pair
from tests.support.sweeps import SLURM

from rollcall.cli.main import main
from rollcall.cluster.host import tails
from rollcall.cluster.state.ledger import Ledger
from rollcall.cluster.state.store import Store
from rollcall.wording import inert

STEERING = "a\x1b[2J\x1b]0;title\x07b\n::error::c\r  ::add-mask::d ##[error]e\x9b2J std::f"


def test_inert_text_keeps_its_words_and_lines():
    assert inert(STEERING) == "ab\n: :error::c\n  : :add-mask::d ## [error]e 2J std::f"
    assert inert("é 终\tx\r\n\x1b[0m::y") == "é 终\tx\n: :y"


@pytest.mark.slow
def test_a_jobs_error_and_log_are_inert_wherever_they_are_printed(project):
    project.configure(script=[f"fail={STEERING}", f"say={STEERING}"])
    for command in ("run", "status", "logs"):
        output = project.rollcall(command, status=None)
        assert ": :error::c" in output and not {"\x1b", "\x9b", "\x07"} & set(output) and "##[" not in output
        assert not [line for line in output.splitlines() if line.lstrip().startswith("::")]


def test_any_file_is_read_whole_and_from_any_line_in_small_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(tails, "_BLOCK_BYTES", 16)
    rng, path = random.Random(0), tmp_path / "log"
    for _ in range(300):
        lines = ["é" * rng.randrange(8) for _ in range(rng.randrange(12))] + ["x"]
        path.write_text("\n".join(lines) + rng.choice(["", "\n"]))
        assert tails.LineReader(path).new_lines(to_the_end=True) == lines
        (reader := tails.LineReader(path)).skip_to_last(count := rng.randrange(15))
        assert reader.new_lines(to_the_end=True) == lines[max(0, len(lines) - count) :]
    path.write_text("no line break, and still no word in two " * 3)
    assert " ".join(tails.LineReader(path).new_blocks(to_the_end=True)).split() == path.read_text().split()


@pytest.mark.slow
def test_a_large_log_is_streamed_and_has_a_tail(site, monkeypatch):
    site.configure(SLURM)
    site.rollcall("submit")
    log = (store := Store(site.project.runs)).log(*Ledger(store).jobs)
    log.parent.mkdir(parents=True)
    log.write_text("".join(f"{number:999}\n" for number in range(40_000)))
    assert site.rollcall("logs", "--tail", "2").split() == ["39998", "39999"]
    assert site.rollcall("logs", "-n", "0") == ""
    assert "give a number of lines" in site.rollcall("logs", "--tail=-1", status=1)
    with (log.parent / "copy").open("w") as copy, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", copy)
        tracemalloc.start()
        site.rollcall("logs")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 12 * 2**20 and (log.parent / "copy").read_bytes() == log.read_bytes()


@pytest.mark.slow
def test_a_report_prints_in_a_latin_1_locale(tmp_path, monkeypatch):
    kernel_pair(tmp_path / "终", provenance=PROVENANCE | {"gate": KERNEL_GATE})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "latin-1"))
    assert main(["-C", str(tmp_path), "report", str(tmp_path / "终")]) == 0
    assert b"VRAM 32.00 GiB -> 22.40 GiB" in printed.getvalue() and b"reports/\\u7ec8/report.html" in printed.getvalue()
