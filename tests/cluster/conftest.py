import pytest

from tests.support.sweeps import SweepProject


@pytest.fixture
def project(tmp_path):
    project = SweepProject(tmp_path / "project")
    yield project
    project.clean_up()
