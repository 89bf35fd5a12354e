"""Starts contenders at once, and gives the GPU to one of them at a time."""

import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

from benchmarks.whole_step.task import Step

Result = tuple[list[Step], dict[str, Any]]
_Found = TypeVar("_Found")
_POLL_S = 0.05


class ContenderError(Exception):
    pass


class Contender(Protocol):
    def hold(self) -> None:
        """Returns once it has started, and waits idle."""

    def result(self) -> Result:
        """Lets it go on, and waits for its steps."""

    def stop(self) -> None:
        """Ends all its processes. It may be called again."""


def take_turns(
    starts: Mapping[str, Callable[[], Contender]],
) -> Generator[tuple[str, Result | Exception], None, None]:
    """Yields each result or error in order. No timed step overlaps another's start, since the host bounds steps."""
    with ThreadPoolExecutor() as threads, ExitStack() as cleanup:
        started: dict[str, Contender] = {}
        for name, start in starts.items():
            try:
                started[name] = start()
                cleanup.callback(started[name].stop)
            except Exception as error:
                yield name, error
        holds = {name: threads.submit(_hold, each) for name, each in started.items()}
        wait(holds.values())
        for name, contender in started.items():
            yield name, holds[name].result() or _finish(contender)


def _hold(contender: Contender) -> Exception | None:
    try:
        contender.hold()
    except Exception as error:
        contender.stop()
        return error
    return None


def _finish(contender: Contender) -> Result | Exception:
    try:
        return contender.result()
    except Exception as error:
        return error
    finally:
        contender.stop()


def watch(look: Callable[[], _Found | None], has_ended: Callable[[], bool], patience_s: float, goal: str) -> _Found:
    """Looks until it finds something. It looks once more after a contender's end, which may follow its last step."""
    deadline = time.monotonic() + patience_s
    while True:
        was_over = has_ended()
        if found := look():
            return found
        if was_over:
            raise ContenderError(f"it ended before {goal}")
        if time.monotonic() > deadline:
            raise ContenderError(f"it took more than {patience_s:g} s to reach {goal}")
        time.sleep(_POLL_S)
