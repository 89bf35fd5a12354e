"""Dumps each rank's stack when a job has stalled, so that the rank that the others wait for can be named."""

from __future__ import annotations

import contextlib
import socket
import sys
import sysconfig
import threading
import time
import traceback

from rollcall.spec.masking import own_masker
from rollcall.spec.meeting import Meeting

_LOOK_EVERY_S = 3
_UNTELLING = (
    sysconfig.get_path("stdlib"),
    "/site-packages/",
    "/dist-packages/",
    "<frozen",
    "/rollcall_runner/runtime/team.py",
)


def answer_when_stalled(meeting: Meeting, rank: int) -> None:
    threading.Thread(target=_answer, args=(meeting, rank, threading.get_ident()), daemon=True).start()


def _answer(meeting: Meeting, rank: int, thread: int) -> None:
    while not _is_asked(meeting):
        time.sleep(_LOOK_EVERY_S)
    stack = traceback.extract_stack(sys._current_frames()[thread])
    waits = any("/torch/distributed/" in frame.filename for frame in stack)
    own = [frame for frame in stack if not any(part in frame.filename for part in _UNTELLING)]
    frame = (own or stack)[-1]
    place = f"{frame.filename}:{frame.lineno}, in {frame.name}"
    lines = own_masker().json(stack.format())
    meeting.post(f"place-{rank}", host=socket.gethostname(), place=place, waits=waits, stack=lines)


def _is_asked(meeting: Meeting) -> bool:
    with contextlib.suppress(OSError):  # a shared filesystem has its bad moments
        return "stalled" in meeting.subjects()
    return False
