"""Runs the subcommand of `rollcall`, and turns exceptions into messages and exit codes.

It imports little before `main` runs, since until then Ctrl-C prints a traceback.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Without `argv` it is the whole program, and handles the process's Ctrl-C."""
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(argv: Sequence[str] | None) -> int:
    import signal

    gc.set_threshold(1_000_000)  # configs make many objects and no garbage, which the collector would keep walking
    atexit.register(gc.freeze)  # The collector need not walk them as the interpreter ends, either.
    handles_ctrl_c = argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def on_ctrl_c(exit_at_once: bool) -> None:
        """Imports and the interpreter's end have nothing to undo, and would print or swallow the exception."""
        if handles_ctrl_c:
            handler = (lambda *_: os._exit(_INTERRUPTED)) if exit_at_once else signal.default_int_handler
            signal.signal(signal.SIGINT, handler)

    on_ctrl_c(exit_at_once=True)
    from rollcall.cli.encoding import print_in_any_locale
    from rollcall.cli.parser import parse
    from rollcall.spec import UserError
    from rollcall.spec.signals import keep_interrupts
    from rollcall.wording import inert

    if argv is None:
        keep_interrupts()
    print_in_any_locale()
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        on_ctrl_c(exit_at_once=False)
        status = int(args.run_command(args))
        sys.stdout.flush()
        return status
    except UserError as error:
        print(inert(f"rollcall: {error}"), file=sys.stderr)
    except BrokenPipeError:  # as in `rollcall plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a full disk or a missing permission is no bug of ours
        if os.environ.get("ROLLCALL_DEBUG"):
            raise
        print(f"rollcall: {error}", file=sys.stderr)
    except (ImportError, RuntimeError) as error:  # what a late import makes of Ctrl-C
        if not isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise
        return _INTERRUPTED
    finally:
        on_ctrl_c(exit_at_once=True)
    return 1
