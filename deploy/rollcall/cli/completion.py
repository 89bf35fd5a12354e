"""Print the script that completes commands, options, entry keys and jobs. In ~/.bashrc or ~/.zshrc:
eval "$(rollcall completion bash)"
"""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path

from rollcall.config.paths import find_root
from rollcall.spec import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def run(args: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["rollcall"], shell=args.shell))
    return 0


def typed_words() -> list[str]:
    """Returns the words after `rollcall`, without the one that is being completed."""
    from argcomplete.lexers import split_line

    return list(split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3][1:])


def answer(parser: argparse.ArgumentParser) -> None:
    """Gives the shell its completions, and exits."""
    from argcomplete import autocomplete

    autocomplete(parser, always_complete_options=False, default_completer=_choices)  # type: ignore[arg-type]


def _choices(action: argparse.Action, **_: object) -> list[str]:
    """Lists the values of an argument. If there are none, the shell offers files."""
    from rollcall.cluster.state.ledger import Ledger
    from rollcall.cluster.state.names import namings
    from rollcall.cluster.state.store import Store
    from rollcall.config.project import load_project

    root = _project_root()
    with contextlib.suppress(UserError, OSError):
        if action.dest == "keys":
            return [entry.key for entry in load_project(root).entries]
        if action.dest in ("targets", "among", "baseline", "candidates"):
            ledger = Ledger(Store.of_project(root))
            names = {each.name for each in namings(ledger.store)}
            return [*names, *ledger.sweeps, *{job.key for job in ledger.jobs.values()}, *ledger.jobs]
    return []


def _project_root() -> Path:
    words = typed_words()
    given = words[words.index("-C") + 1 :][:1] if "-C" in words else []
    return Path(given[0]).expanduser() if given else find_root(Path.cwd())
