"""Finds a row's script by InferenceX's naming, and the files that such a script runs."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from rollcall.config.entry import Entry
from rollcall.config.project import Project
from rollcall.spec.lookup import setting_of
from rollcall.spec.serving import AIPERF, SCRIPTS, script_names
from rollcall.sweep.axes import Settings

_LIBRARY = "benchmarks/benchmark_lib.sh"
_CLIENTS = {
    "fixed-seq-len": ("utils/bench_serving",),
    "agentic-coding": ("utils/agentic", "utils/agentic-benchmark"),
}
_BESIDE_THE_SCRIPT = re.compile(rb'\$\(dirname "?\$0"?\)"?/([\w./-]+)')
_CLIENT_FILE = re.compile(r"(?!.*/test_).*\.(py|txt)")


def with_script(project: Project, entry: Entry, kind: str, settings: Settings) -> Settings:
    """Gives a row that names no script the one that InferenceX's launchers would run, if the project has it."""
    if project.named_scripts and lacks_script(settings):
        for name in wanted_scripts(project, entry, kind, settings):
            if name in project.named_scripts:
                return settings | {"script": name, "workspace": True}
    return settings


def lacks_script(settings: Settings) -> bool:
    """Says whether a row still needs its script found. InferenceX starts multi-node rows in other ways, without one."""
    return "script" not in settings and "prefill" not in settings and setting_of(settings, "workspace") is not False


def wanted_scripts(project: Project, entry: Entry, kind: str, settings: Settings) -> list[str]:
    """Lists the names that a row's script may have, by the hardware of its runner's machines.

    A runner that `--set` chose has the hardware of the label that it replaces.
    """
    runners = [entry.runner] if entry.runner in project.labels else [entry.runner, entry.mapping.get("runner")]
    machines = [project.labels.get(name, [name])[0] for name in dict.fromkeys(runners) if isinstance(name, str)]
    decoding = setting_of(settings, "spec-decoding")
    return [
        name
        for machine in machines
        for name in script_names(kind, entry.model_prefix, entry.precision, machine, entry.framework, decoding)
    ]


def expects_script(project: Project, entry: Entry) -> bool:
    """Says whether an entry is InferenceX's, so that its server's flags are in a script, even if that is not here."""
    checkout = (project.root / entry.document.path).parent.parent
    return str(entry.mapping.get("runner")) in project.labels or (checkout / SCRIPTS).is_dir()


def client_files(project: Project, kind: str) -> list[str]:
    """Lists the library and the client that every script of a scenario runs. Some may be missing."""
    own = [name for folder in _CLIENTS[kind] for name in project.tree.files(folder) if _CLIENT_FILE.fullmatch(name)]
    return [_LIBRARY, *own, *(_submodule_head(project.root) if kind == "agentic-coding" else ())]


def files_beside(project: Project, script: str) -> list[str]:
    """Lists what a script names from its own folder, such as a chat template or a patch."""
    names = _BESIDE_THE_SCRIPT.findall(project.tree.read(script) or b"")
    return [posixpath.normpath(posixpath.join(posixpath.dirname(script), name.decode())) for name in names]


def _submodule_head(root: Path) -> list[str]:
    """Names the file that holds AIPerf's commit.

    It stands in for AIPerf, which is too large to hash for every `plan`.
    """
    link = root / AIPERF / ".git"
    folder = link.read_text(errors="replace").removeprefix("gitdir:").strip() if link.is_file() else ".git"
    return [posixpath.normpath(posixpath.join(AIPERF, folder, "HEAD"))]
