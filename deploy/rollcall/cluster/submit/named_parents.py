"""Says whether a job can load its parent's checkpoint."""

from __future__ import annotations

import contextlib
import json

from rollcall.cluster.state.inheritance import saved_steps
from rollcall.cluster.state.store import Store
from rollcall.spec import JobSpec
from rollcall.spec.lineage import Link
from rollcall.sweep.edits import FIXED_IN_OLD_CHECKPOINTS


def why_unloadable(store: Store, old: JobSpec, link: Link) -> str | None:
    if not (moved := [name for name in FIXED_IN_OLD_CHECKPOINTS if name in link.settings]):
        return None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the job itself tells of damage
        checkpoint = saved_steps(store.run(old.id))[link.step or 0]
        if json.loads((checkpoint / "progress.json").read_bytes())["version"] < 3:
            return (
                f"an earlier Rollcall saved step {link.step} of {old.id}, for one `{moved[0]}` only. Go on with "
                f"`{moved[0]}` as it was until the job has saved again, and change it then."
            )
    return None
