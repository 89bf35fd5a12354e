"""A launcher that uses containers imports its image from a registry, or says why not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rollcall.checks.context import Context
from rollcall.config.problem import WARNING, Problem

if TYPE_CHECKING:
    from rollcall.checks.shell import Script, Word

SEVERITY = WARNING
WHY = "A squash file of unknown origin may not be the image that the config names."

_FIX = 'Run `enroot import -o "$SQUASH_FILE" "docker://$IMAGE"` first, or say in a comment why enroot is not used.'
_ON_IMPORTING = re.compile(r"enroot|import.*(image|container|squash)|(image|container|squash).*import", re.IGNORECASE)
_SAYS_WHY = re.compile(r"\b(no|not|never|without|skip\w*|because|since|instead|already|\w+n't)\b", re.IGNORECASE)


def check(context: Context) -> Iterator[Problem]:
    def wanted(path: str, text: str) -> object:
        return re.fullmatch(r"runners/launch_[^/]*", path) and re.search("enroot|--container-image|docker|podman", text)

    for script in context.scripts("runners", wanted):
        use = _container_use(script)
        if use and not _imports(context, script) and not _says_why(script):
            yield Problem(
                script.place(use), "this launcher starts a container, but imports no image with enroot.", _FIX
            )


def _container_use(script: Script) -> Word | None:
    forms = [("--container-image(=.*)?",), ("enroot", "start|create"), ("docker|podman", "run")]
    return next((word for command in script.commands for form in forms if (word := command.find(*form))), None)


def _imports(context: Context, script: Script) -> bool:
    sourced = {
        command.words[1].text.rpartition("/")[2]
        for command in script.commands
        if len(command.words) > 1 and command.words[0].text in ("source", ".")
    }
    helpers = context.scripts("runners", lambda path, _: path.rpartition("/")[2] in sourced, named_only=False)
    for part in (script, *helpers):
        for command in part.commands:
            if command.find("enroot", "import"):
                words = [word.text for other in part.with_variables(command) for word in other.words]
                # The address may be put together elsewhere, such as in a function.
                from_registry = any("docker://" in word for word in words) or command.words[-1].text.startswith("$")
                if from_registry and any(re.match("-o|--output", word) for word in words):
                    return True
    return False


def _says_why(script: Script) -> bool:
    prose = [comment for comment in script.comments if "rollcall:" not in comment and "docker://" not in comment]
    return any(_ON_IMPORTING.search(comment) and _SAYS_WHY.search(comment) for comment in prose)
