"""Gives one of InferenceX's scripts the /workspace that its launchers do: a checkout that it may write to."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from rollcall.spec import JobSpec, UserError
from rollcall.spec.serving import WORKSPACE, workspace_in

NO_BUBBLEWRAP = (
    f"the script expects {WORKSPACE}, which takes bubblewrap where there is no container. Install `bubblewrap`, or "
    "give the runner a `launcher`."
)


@contextlib.contextmanager
def workspace(spec: JobSpec, results: Path) -> Iterator[list[str]]:
    """Yields the words that start a command in the workspace, which is `results` with links to the project's code.

    Nothing else is linked, or the script would write through to a `server.log` or `results/` that the project has.
    """
    project, place = Path(spec.project_dir), workspace_in(spec.image)
    tops = {"benchmarks", "utils", Path(spec.setting("script")).parts[0]}
    links = [results / name for name in tops if (project / name).exists()]
    for link in links:
        link.symlink_to(project / link.name)
    is_mounted = Path(place).exists() and results.samefile(place)
    try:
        yield [*([] if is_mounted else _bubblewrap(results, place)), "env", "-C", place, f"PWD={place}"]
    finally:
        for link in links:  # a bundle must not lead out of itself
            link.unlink(missing_ok=True)


def _bubblewrap(results: Path, place: str) -> list[str]:
    """Returns the bubblewrap command that mounts `results` at `place`.

    Only root can add a folder to /, so the command gets a root of its own with all else that the host's has.
    """
    if not shutil.which("bwrap"):
        raise UserError(NO_BUBBLEWRAP)
    words = ["bwrap", "--die-with-parent"]
    for top in (top for top in Path("/").iterdir() if str(top) != place):
        words += ["--symlink", str(top.readlink())] if top.is_symlink() else ["--dev-bind-try", str(top)]
        words.append(str(top))
    return [*words, "--bind", str(results), place]
