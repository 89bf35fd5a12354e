"""A failure of one rank that leaves the trainer whole is held until all ranks can hear of it, so that they can save."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rollcall.spec import UserError
from rollcall.spec.claims import Superseded
from rollcall_runner.runtime.child_process import deaths_interrupt
from rollcall_runner.runtime.errors import ChildDied, JobError
from rollcall_runner.runtime.interrupts import is_terminated

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setback:
    message: str
    is_users: bool = False

    def error(self) -> Exception:
        return (UserError if self.is_users else JobError)(self.message)


def setback_of(error: BaseException) -> Setback:
    if isinstance(error, UserError | JobError | ChildDied):
        return Setback(str(error), isinstance(error, UserError))
    log.error("Unexpected failure.", exc_info=error)
    return Setback(f"{type(error).__name__}: {error}")


class Halted(Exception):
    """Raised on every rank at the same point, with a `Setback`."""


class Setbacks:
    def __init__(self) -> None:
        self.first: Setback | None = None
        self._are_held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile a server's death interrupts neither an update nor a collective. The next request finds it."""
        self._are_held = True
        try:
            with deaths_interrupt(False):
                yield
        finally:
            self._are_held = False

    def attempt(self, action: Callable[[], T]) -> T | None:
        """None if it fails while setbacks are held. It must neither change the trainer nor wait for another rank."""
        if not self._are_held:
            return action()
        try:
            return action()
        except (Exception, ChildDied) as error:
            self.report(setback_of(error))
        except SystemExit as error:
            if isinstance(error, Superseded) or is_terminated():
                raise
            self.report(Setback(f"the reward called sys.exit({error.code!r}). Return a number, or raise.", True))
        return None

    def succeeds(self, action: Callable[[], object]) -> bool:
        return self.attempt(lambda: [action()]) is not None

    def report(self, setback: Setback) -> None:
        """Holds it, or raises it where setbacks are not held."""
        if not self._are_held:
            raise setback.error()
        self.first = self.first or setback
