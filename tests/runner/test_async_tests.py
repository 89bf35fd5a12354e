"""`python-tests` refuses an `async` test that nothing awaits, since any code would pass it."""

import pytest
from tests.support.rewards import attempt

from rollcall.spec import UserError
from rollcall_runner.tasks.rewards.code_tests import tests_of as cases_of

METHOD = "    async def test_sum(self):\n        assert await add(1, 2) == 3\n"


@pytest.mark.parametrize(
    "tests",
    [
        f"class TestAdd:\n{METHOD}",
        f"import unittest\nclass Sums(unittest.TestCase):\n{METHOD}",
        "async def test_sum():\n    if await add(1, 2) != 3:\n        raise ValueError",
    ],
)
def test_one_that_is_only_collected_is_refused(tests):
    with pytest.raises(UserError, match="nothing awaits its `test_sum`"):
        cases_of(attempt("", tests).problem)


@pytest.mark.parametrize(
    "tests",
    [
        f"import asyncio\nclass TestAdd:\n{METHOD}asyncio.run(TestAdd().test_sum())",
        f"import unittest\nclass Sums(unittest.IsolatedAsyncioTestCase):\n{METHOD}",
    ],
)
def test_one_that_is_awaited_is_kept(tests):
    assert [case.tests for case in cases_of(attempt("", tests).problem)] == [tests]
