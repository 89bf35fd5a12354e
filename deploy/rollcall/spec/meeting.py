"""Lets the processes of one attempt at a job leave notes for each other, across nodes and containers.

| note | left by | says |
|---|---|---|
| `begun`, `over` | the first node's supervisor | that spec.json is written; that the other nodes are to leave |
| `left-NODE` | each other supervisor | that its node has nothing of the job left |
| `address-NODE` | each runner | how its node is reached |
| `rendezvous` | the first runner | the first node's address, once all nodes have arrived |
| `store/` | the ranks | torch's store |
| `cause` | whoever fails first | why the job ends |
| `stalled` | the first node's supervisor | that the job makes no progress |
| `place-RANK` | each rank, in answer | what it is doing |
"""

from __future__ import annotations

import json
import os
from typing import Any

from rollcall.spec import RunFolder, create_atomically

NOTE_VERSION = 1
Note = dict[str, Any]


class Meeting:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name = name
        self._root = folder.logs / "attempts" / name

    def post(self, subject: str, **fields: Any) -> Note:
        """Posts a note unless its subject has one, and returns the note that is kept."""
        self._root.mkdir(parents=True, exist_ok=True)
        create_atomically(self._root / subject, json.dumps({"version": NOTE_VERSION, **fields}))
        return self.read(subject) or fields

    def read(self, subject: str) -> Note | None:
        return json.loads((self._root / subject).read_bytes()) if subject in self.subjects() else None

    def subjects(self) -> set[str]:
        """Lists the folder, since NFS remembers for up to a minute that a name was missing."""
        self._root.mkdir(parents=True, exist_ok=True)
        return set(os.listdir(self._root))  # noqa: PTH208
