"""Checks configs and submits jobs on the login node. `rollcall.load` opens a project from Python.

The API is imported on first use, because every command and every job imports this file, and a job has no API.
"""

import importlib

TYPE_CHECKING = False  # importing `typing` would slow every command down
__all__ = ["Blocked", "Project", "Result", "Sweep", "UserError", "load"]

if TYPE_CHECKING:
    from rollcall.api.dialogue import Blocked
    from rollcall.api.project import Project, Sweep, load
    from rollcall.api.results import Result
    from rollcall.spec import UserError
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(
            importlib.import_module("rollcall.spec" if name == "UserError" else "rollcall.api.project"), name
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
