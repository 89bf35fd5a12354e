"""Defines failures that the runner explains in words, beside the user's mistakes of `rollcall.spec.UserError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from rollcall.spec import UserError


class JobError(Exception):
    """The job cannot go on, for a cause that the message gives in full; no traceback is shown."""


class UpdateRefused(JobError):
    """An update would damage the weights, and is not made. Every trainer rank raises this at the same point."""


class ChildDied(BaseException):
    """A server of the job ended. It is raised wherever the main thread is, so no `except Exception` may catch it."""


@contextmanager
def starting(program: str, variable: str) -> Iterator[None]:
    """Reports a program that cannot be started as a mistake in the environment variable that chooses it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot start {program} ({error.strerror}). Check {variable}.") from error
