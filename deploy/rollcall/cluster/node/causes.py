"""Works out why a runner has failed, from another node's report, its result or its exit status."""

from __future__ import annotations

import signal

from rollcall.cluster.host.records import Damaged
from rollcall.cluster.state.failures import Failure, FailureKind, classify, failure
from rollcall.cluster.state.outcomes import read_result
from rollcall.spec import JobSpec, RunFolder
from rollcall.spec.meeting import Meeting
from rollcall.spec.signals import signal_name


def explain_failure(
    spec: JobSpec, folder: RunFolder, meeting: Meeting, project: str, status: int, output: str
) -> Failure:
    """Explains the end of the first node's runner. Paths into the snapshot are shown as paths into `project`."""
    if (cause := meeting.read("cause")) and "failure" in cause and status > 0:
        return Failure(*cause["failure"])
    try:
        result = read_result(folder.root, {})
    except Damaged as error:
        return failure("damaged", str(error))
    if not result:
        return explain_exit(folder, status, output)
    message = result.error or "The runner gave no reason."
    is_users = f"{spec.project_dir}/" in message or f"{spec.origin}: " in message
    kind: FailureKind = "user-code" if is_users else "launch" if "ModuleNotFoundError" in message else "other"
    return classify(message.replace(spec.project_dir, project), "", kind)


def explain_exit(folder: RunFolder, status: int, output: str) -> Failure:
    """Explains the end of a runner that has written no result."""
    if status < 0:
        killed = f"The runner was killed by {signal_name(-status)}."
        return classify(killed, output, "host-memory" if status == -signal.SIGKILL else "other")
    kind: FailureKind = "other" if folder.metrics.exists() and "pyxis: " not in output else "launch"
    return classify(f"The runner exited with status {status} and wrote no result.", output, kind)
