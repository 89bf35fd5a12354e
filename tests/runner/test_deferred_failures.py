import signal

import pytest

from rollcall.spec.claims import EXIT_SUPERSEDED, Superseded
from rollcall_runner.runtime import interrupts
from rollcall_runner.runtime.failures import DeferredFailures


def test_an_error_is_held_for_a_save_but_a_signal_or_a_lost_claim_is_not():
    def lose_the_claim():
        raise Superseded(EXIT_SUPERSEDED)

    failures = DeferredFailures()
    with failures.held():
        assert failures.attempt(lambda: 1 / 0) is None
        for stop in (lose_the_claim, lambda: interrupts._terminate(signal.SIGTERM, None)):
            with pytest.raises(SystemExit):
                failures.attempt(stop)
    assert "ZeroDivisionError" in failures.first.message
