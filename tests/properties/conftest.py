import contextlib

import pytest
from tests.properties.target import opened


@pytest.fixture
def target(tmp_path):
    """Opens a target by its name, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(opened(name, tmp_path))
