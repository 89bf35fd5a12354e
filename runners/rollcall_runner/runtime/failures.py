"""Defers a rank's failure that leaves the trainer intact until all ranks can hear of it, so that they can save."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rollcall.spec import UserError
from rollcall_runner.runtime.child_process import deaths_interrupt
from rollcall_runner.runtime.errors import ChildDied, JobError

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    message: str
    is_users: bool = False

    def error(self) -> Exception:
        return (UserError if self.is_users else JobError)(self.message)


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, UserError | JobError | ChildDied):
        return Failure(str(error), isinstance(error, UserError))
    log.error("Unexpected failure.", exc_info=error)
    return Failure(f"{type(error).__name__}: {error}")


class Halted(Exception):
    """Every rank raises this at the same point, with the `Failure` as its argument."""


class DeferredFailures:
    def __init__(self) -> None:
        self.first: Failure | None = None
        self._are_held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Defers failures, so that a server's death interrupts no update or collective. The next request finds it."""
        self._are_held = True
        try:
            with deaths_interrupt(False):
                yield
        finally:
            self._are_held = False

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Runs an action that neither changes the trainer nor waits for a rank. A deferred failure gives None."""
        if not self._are_held:
            return action()
        try:
            return action()
        except (Exception, ChildDied) as error:
            self.report(failure_of(error))
        return None

    def succeeds(self, action: Callable[[], object]) -> bool:
        return self.attempt(lambda: [action()]) is not None

    def report(self, failure: Failure) -> None:
        """Defers a failure, or raises it outside `held`."""
        if not self._are_held:
            raise failure.error()
        self.first = self.first or failure
