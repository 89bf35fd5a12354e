"""Each rule has a file of its name. To add one, imitate a neighbour, list it here and add it to docs/rules.md."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from rollcall.checks.context import Context
    from rollcall.config.problem import Problem, Severity

# These judge the configs, both in `check` and before each submission.
CONFIG_RULES = (
    "schema",
    "changelog",
    "image-public",
    "image-pullable",
    "image-version",
    "overlay",
    "model-prefix",
    "topology",
    "runner",
    "sbatch",
    "script",
    "hub",
    "fit",
    "truncated-sampling",
    "gate-arms",
    "after",
    "from-scenario",
    "halving",
    "secret",
)
# These judge the repository's other files, in `check` alone.
REVIEW_RULES = ("project-files", "enroot-import", "expert-parallel", "server-args", "mtp-chat-template", "line-count")
RULES = CONFIG_RULES + REVIEW_RULES


class Rule(Protocol):
    SEVERITY: Severity
    WHY: str

    def check(self, context: Context) -> Iterable[Problem]: ...


def load_rule(name: str) -> Rule:
    return cast(Rule, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
