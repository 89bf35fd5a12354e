"""Judges a benchmark script without running it. The login node asks too, so nothing here needs Linux."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from rollcall.spec import UserError


def check_script(script: str, project: Path) -> None:
    path = project / script
    if not path.is_file():
        raise UserError(f"script {script}: there is no file {path}. Its path starts at the project's root.")
    if b"\r\n" in path.read_bytes():
        raise UserError(f"{path}: its lines end in CR LF, which Bash misreads. Save it with Unix line ends.")
    # Only parsed. A script may turn extglob on, which changes what parses.
    if shutil.which("bash"):
        parsed = subprocess.run(["bash", "-O", "extglob", "-n", path], capture_output=True, text=True, errors="replace")
        if parsed.returncode:
            raise UserError(f"{parsed.stderr.strip().partition(chr(10))[0]}. Correct the script.")
