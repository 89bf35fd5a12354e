"""Each entry's runner is defined in runners.yaml."""

from __future__ import annotations

from collections.abc import Iterator

from rollcall.checks.context import Context
from rollcall.config.problem import BLOCKING, INFO, WARNING, Problem
from rollcall.spec.typos import nearest

SEVERITY = WARNING
WHY = "Without a runner, nothing says where the job runs or how it is started."


def check(context: Context) -> Iterator[Problem]:
    project = context.project
    documents = [file.document for file in project.runners_files]
    if not all(document.readable for document in documents):
        return
    written = [document.value.get("runners") for document in documents if isinstance(document.value, dict)]
    defined = [name for each in written if isinstance(each, dict) for name in each]  # also those that fail the schema
    labels_reported = False
    for entry in context.entries:
        name, place = entry.runner, entry.place_of("runner")
        if not name or name in defined:
            continue
        define = f"Define it under `runners:` in {documents[-1].path}, with an `executor` and a `launcher`."
        if name in project.labels and len(documents) == 1:
            define += " Or do so in a file of your own, and name that in ROLLCALL_RUNNERS."
        if name not in project.labels:
            near = nearest(name, [*defined, *project.labels])
            fix = f"Did you mean `{near}`? Otherwise: {define}" if near else define
            severity = BLOCKING if context.submitting else WARNING
            yield Problem(place, f"the runner `{name}` is not defined.", fix, near, severity)
        elif context.submitting:
            yield Problem(place, f"the runner `{name}` is only a label.", define, severity=BLOCKING)
        elif not labels_reported:
            labels_reported = True
            message = f"`{name}` is only a label: entries that name one can be planned, but not submitted."
            yield Problem(place, message, define, severity=INFO)
