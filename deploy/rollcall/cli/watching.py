"""Follows jobs until they end: lines that scroll, and on a terminal a live table under them."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator

from rollcall.api.following import poll
from rollcall.cli import job_text
from rollcall.cli.symptom_text import Symptoms
from rollcall.cli.targets import warn
from rollcall.cluster.host.tails import LineReader, parse_metrics, tail
from rollcall.cluster.state.ledger import JobInfo, Ledger
from rollcall.cluster.state.states import JobState
from rollcall.wording import inert, printable

MOST_FOLLOWED = 8  # more jobs than this are told of by counts, not by steps


@contextlib.contextmanager
def live_area() -> Iterator[Callable[[Callable[[int], str]], None]]:
    """Yields a function that redraws the foot of a terminal with `make(most_lines)`. In a pipe, that does nothing."""
    if not sys.stdout.isatty():
        yield lambda make: None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True) as live:

        def draw(make: Callable[[int], str]) -> None:
            live.update(Text(make(max(1, live.console.height - 6)), no_wrap=True, overflow="ellipsis"), refresh=True)

        yield draw


class Progress:
    """Prints jobs' progress. Create it before they are queued, since it skips the steps that are on file by then."""

    def __init__(self, ledger: Ledger, jobs: list[JobInfo], with_steps: bool, quiet: bool = False) -> None:
        self._ledger, self._jobs, self._quiet = ledger, jobs, quiet
        followed = jobs if with_steps and len(jobs) <= MOST_FOLLOWED else []
        self._readers = {job.id: LineReader(ledger.store.run(job.id).metrics) for job in followed}
        self._seen = {job_id: set(reader.new_lines()) for job_id, reader in self._readers.items()}
        self._told: dict[str, str] = {}
        self._symptoms = Symptoms(ledger.store)

    def follow(self) -> list[JobState]:
        if self._quiet:
            return deque(poll(self._ledger, self._jobs, warn), maxlen=1).pop()
        started = time.monotonic()
        with live_area() as draw:
            for states in poll(self._ledger, self._jobs, warn):
                self._tell(states)
                draw(lambda lines, states=states: self._foot(states, lines, time.monotonic() - started))  # type: ignore[misc]
        return states

    def _tell(self, states: list[JobState]) -> None:
        if not self._readers:
            self._tell_change("", job_text.tally(states))
            return
        for state in states:
            prefix = f"{state.job.id}  " if len(states) > 1 else ""
            if state.active:
                self._tell_change(state.job.id, f"{prefix}{state.state}{f' ({state.reason})' if state.reason else ''}")
            for line in self._readers[state.job.id].new_lines():
                if line not in self._seen[state.job.id] and (row := parse_metrics(line)):
                    self._seen[state.job.id].add(line)
                    state.step, state.reward = row["step"] + 1, row.get("rollout/reward_mean")
                    print(prefix + job_text.step_text(row, state.job.steps), flush=True)
            for each in self._symptoms.of(state):
                self._tell_change(f"{state.job.id} {each.symptom} {each.first_step}", prefix + each.text)

    def _tell_change(self, subject: str, text: str) -> None:
        if self._told.get(subject) != text:
            self._told[subject] = text
            print(inert(text), flush=True)

    def _foot(self, states: list[JobState], lines: int, seconds: float) -> str:
        last = f"{int(seconds) // 60}:{int(seconds) % 60:02} elapsed"
        if len(states) == 1 and states[0].state == "running":
            log = tail(self._ledger.store.log(states[0].job.id), 1024).strip().splitlines()
            last += f"  {printable(log[-1])}" if log else ""
        return f"\n{job_text.table(states, self._symptoms, lines)}\n{last}"
