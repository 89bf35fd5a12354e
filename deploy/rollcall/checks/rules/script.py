"""Each single-node row of InferenceX's finds its script."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.entry import INFERENCEX_KINDS
from rollcall.config.problem import BLOCKING, WARNING, Problem
from rollcall.sweep.inferencex import expects_script, lacks_script, wanted_scripts

SEVERITY = WARNING
WHY = "InferenceX keeps a server's flags in its script, so without it another server would be measured."


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    if not (context.submitting or project.named_scripts):  # its configs may be checked without the rest of it
        return
    for point in context.points:
        entry, kind, settings = point.entry, point.scenario.kind, point.settings
        if kind not in INFERENCEX_KINDS or not lacks_script(settings):
            continue
        if point.setting("workspace") or expects_script(project, entry):
            names = " or ".join(wanted_scripts(project, entry, kind, settings))
            fix = "Run Rollcall in a checkout that has it, or add `script: PATH`."
            if (kind, entry.framework) == ("fixed-seq-len", "vllm"):
                fix += " For Rollcall's own benchmark, without a script's flags, set `workspace: false`."
            severity = BLOCKING if context.submitting else WARNING
            yield Problem(entry.place, f"the project has no script {names}.", fix, severity=severity)
