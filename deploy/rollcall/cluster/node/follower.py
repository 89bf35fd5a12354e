"""Supervises a job's ranks on a node other than its first. The first node makes all decisions and records them."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from rollcall.cluster.host.processes import host_name
from rollcall.cluster.node.causes import explain_exit
from rollcall.cluster.node.launching import enter, runner_command
from rollcall.cluster.node.supervisor import OutOfTime, Stopped, Supervisor
from rollcall.cluster.state.batch_folder import BatchFolder
from rollcall.cluster.state.failures import Failure, classify
from rollcall.spec import EXIT_INTERRUPTED, UserError
from rollcall.spec.meeting import Meeting
from rollcall.sweep.readers import make_folder

LEAVING_S = 60  # for the other nodes to end their ranks and say so


def dismiss_followers(meeting: Meeting, nodes: int, pause: Callable[[], None]) -> list[int]:
    """Tells the other nodes to leave, and returns those that do not answer. Slurm takes minutes to notice a death."""
    absent, deadline = list(range(1, nodes)), time.monotonic() + LEAVING_S
    if absent:
        meeting.post("over")
    while absent and time.monotonic() < deadline:
        pause()
        subjects = meeting.subjects()
        absent = [node for node in absent if f"left-{node}" not in subjects]
    return absent


class Follower:
    def __init__(self, batch_folder: BatchFolder, index: int, node: int, attempt: str) -> None:
        self._store, self._batch, self._node = batch_folder.store, batch_folder.read(), node
        self._spec = spec = self._batch.specs[index]
        self._folder = self._store.run(spec.id)
        make_folder(self._folder.root, spec.provenance.get("readers"))
        enter(self._batch, self._folder.root)
        self._meeting = Meeting(self._folder, attempt)
        log, minutes = self._store.log(spec.id, node), self._batch.minutes
        self._supervisor = Supervisor(spec, self._folder, log, minutes, self._cancellation)
        self._batch_folder = batch_folder
        self._supervisor.watchdog = self._leave_when_over
        self.pause, self.execute = self._supervisor.pause, self._supervisor.execute
        self.announce = self._supervisor.note

    def run(self) -> None:
        """Runs this node's ranks.

        It never fails, since srun would then kill the first node before that wrote the result.
        """
        with suppress(Stopped, OutOfTime):
            while "begun" not in self._meeting.subjects():
                self.pause()
            self.announce(f"starting on {host_name()} as node {self._node}")
            if problem := self._work():
                problem = problem._replace(message=f"node {self._node} ({host_name()}): {problem.message}")
                with suppress(OSError):
                    self._meeting.post("cause", error="\n".join((problem.message, *problem.lines)), failure=problem)
        with suppress(OSError):
            if self._batch_folder.path.exists():
                self._meeting.post(f"left-{self._node}")

    def _cancellation(self) -> bool | None:
        """Reports only a cancellation without saving. The first node decides whether there is anything to save."""
        is_stopped = self._batch_folder.cancelled().get(self._spec.id) is False or not self._batch_folder.path.exists()
        return False if is_stopped else None

    def _work(self) -> Failure | None:
        try:
            command = runner_command(self._store, self._batch, self._spec, self._meeting, self._node, self)
            if isinstance(command, Failure):
                return command
            status, output = self.execute(command, can_save=True)
        except (UserError, OSError) as error:
            return classify(str(error), "", "launch")
        return None if status in (0, EXIT_INTERRUPTED) else explain_exit(self._folder, status, output)

    def _leave_when_over(self) -> None:
        if "over" in self._meeting.subjects():
            raise Stopped
