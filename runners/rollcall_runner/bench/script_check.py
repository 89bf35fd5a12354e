"""Judges a benchmark script without running it. The login node asks too, so nothing here needs Linux."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
from pathlib import Path

from rollcall.spec import JobSpec, UserError
from rollcall.spec.serving import AIPERF
from rollcall_runner.bench.script_variables import ADJUSTABLE, variables

_WHOLE = "Use a whole checkout of InferenceX."
_NEEDED = {  # by the words with which a script of InferenceX's calls for it
    "benchmark_lib.sh": ("benchmarks/benchmark_lib.sh", _WHOLE),
    "run_benchmark_serving": ("utils/bench_serving/benchmark_serving.py", _WHOLE),
    "install_agentic_deps": (f"{AIPERF}/pyproject.toml", "Run `git submodule update --init`."),
}


def check_script(spec: JobSpec) -> None:
    script, project = spec.setting("script"), Path(spec.project_dir)
    _check_text(script, project)
    given = (spec.setting("variables") or {}).keys() - set(ADJUSTABLE)
    if given and (taken := given & {*variables(spec), "PORT", "RESULT_DIR"}):
        raise UserError(f"`variables` sets {min(taken)}, which a script gets from its row. Change the row instead.")
    if spec.setting("workspace"):
        text = (project / script).read_text(errors="replace")
        for sign, (name, fix) in _NEEDED.items():
            if re.search(rf"^[^#\n]*{sign}", text, re.MULTILINE) and not (project / name).is_file():
                raise UserError(f"script {script} needs {name}, which the project lacks. {fix}")


@functools.lru_cache(maxsize=1)  # a row's jobs share their script
def _syntax_error(text: bytes) -> str:
    """Returns the first syntax error that bash finds in a script, or an empty text."""
    # A script may turn extglob on, which changes what parses.
    parsed = subprocess.run(["bash", "-O", "extglob", "-n"], input=text, capture_output=True)
    return parsed.stderr.decode(errors="replace").partition("\n")[0].removeprefix("bash: ") if parsed.returncode else ""


def _check_text(script: str, project: Path) -> None:
    path = project / script
    if not path.is_file():
        raise UserError(f"script {script}: there is no file {path}. Its path starts at the project's root.")
    if b"\r\n" in path.read_bytes():
        raise UserError(f"{path}: its lines end in CR LF, which Bash misreads. Save it with Unix line ends.")
    if shutil.which("bash") and (error := _syntax_error(path.read_bytes())):
        raise UserError(f"{path}: {error}. Correct the script.")
