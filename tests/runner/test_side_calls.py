"""A tool's or environment's time limit does not run while the job's loop stands still."""

import asyncio
import threading

import pytest

from rollcall_runner.tasks import math_verify_threads
from rollcall_runner.tasks.side_calls import Outcome, call_aside


@pytest.mark.slow
def test_a_math_verify_call_that_waits_through_training_is_not_late(monkeypatch):
    math_verify_threads.allow_math_verify_in_threads()
    monkeypatch.setattr(math_verify_threads, "_main_loop", None)
    from math_verify import parse, verify

    is_training = threading.Event()

    def grade():
        is_training.wait()
        return verify(parse("$5$"), parse(r"$\frac{10}{2}$"))

    with asyncio.Runner() as runner:
        call = runner.get_loop().create_task(call_aside(grade, timeout=1000))
        runner.run(asyncio.sleep(0))
        is_training.set()
        clock = runner.get_loop().time
        runner.get_loop().time = lambda: clock() + 5000  # the training phase has taken that long
        assert runner.run(asyncio.wait_for(call, None)) == Outcome(True)


def test_a_call_that_never_returns_is_still_late():
    never = threading.Event()
    assert asyncio.run(call_aside(never.wait, timeout=0.05)) is None
    never.set()
