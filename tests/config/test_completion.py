"""The printed script, in a real Bash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.project import KEY

pytestmark = pytest.mark.slow
_TAB = """eval "$(rollcall completion bash)"
COMP_LINE=$1 COMP_POINT=${#1}
$(complete -p rollcall | sed 's/.*-F \\([^ ]*\\).*/\\1/') rollcall
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rollcall su", ["submit"]),
        ("rollcall submit --dr", ["--dry-run"]),
        ("rollcall check --format s", ["sarif"]),
        ("rollcall images l", ["lock", "list"]),
        ("rollcall -C project plan ti", [KEY]),
        ("rollcall plan ti", []),  # outside a project
    ],
)
def test_tab(project, line, offered):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    bash = ["bash", "--norc", "-c", _TAB, "bash", line]
    done = subprocess.run(bash, cwd=project.root.parent, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == offered
