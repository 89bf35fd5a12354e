"""`python -m rollcall_runner.export RUN CHECKPOINT TARGET` reads the job's spec on stdin, and answers in JSON.

TARGET is an empty folder. The answer has `notes`, or `error`, or `damage` where another step might do.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, RunFolder, UserError
from rollcall_runner.export.conversion import convert
from rollcall_runner.export.pieces import Damaged
from rollcall_runner.runtime.without_torch import without_torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "checkpoint", "target", "--model"):
        parser.add_argument(name, type=Path)
    arguments, spec = parser.parse_args(), JobSpec(**json.load(sys.stdin))
    answer: dict[str, Any]
    with without_torch():
        try:
            notes = convert(spec, RunFolder(arguments.run), arguments.checkpoint, arguments.target, arguments.model)
            answer = {"notes": notes}
        except Damaged as error:
            answer = {"damage": str(error)}
        except (UserError, OSError) as error:
            answer = {"error": str(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
