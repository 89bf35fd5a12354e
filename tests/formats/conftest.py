import subprocess
from pathlib import Path

import pytest
from tests.support.project import project  # noqa: F401

RELEASE = "07506c8"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The source tree of 0.1, with its own scripted runner."""
    parts = ["deploy", "runners", "kernels", "images", "tests/support/scripted"]
    archive = subprocess.run(["git", "archive", RELEASE, *parts], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the repository's history, with the release {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
