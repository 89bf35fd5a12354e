"""The user's code is judged alike whether its functions are `def` or `async def`."""

import pytest

from rollcall.fit.user_modules import Mistake, environment_may_score
from rollcall.fit.user_rewards import read_signature
from rollcall.fit.user_tools import check_tools, tool_definitions

pytestmark = pytest.mark.parametrize("define", ["def", "async def"])


def test_an_environment_scores_by_its_own_reward(tmp_path, define):
    (tmp_path / "own.py").write_text(f"class Scoring:\n    {define} reward(self): ...\nclass Silent: ...\n")
    assert environment_may_score("own:Scoring", tmp_path)
    assert not environment_may_score("own:Silent", tmp_path)


def test_one_function_may_be_all_tools(tmp_path, define):
    (tmp_path / "own.py").write_text(f'{define} search(query):\n    """Searches."""\n')
    assert [function.name for _, function in tool_definitions("own:search", tmp_path)] == ["search"]
    with pytest.raises(Mistake, match="has no type for `query`"):
        check_tools("own:search", tmp_path)


def test_a_reward_may_be_defined_under_a_condition(tmp_path, define):
    (tmp_path / "own.py").write_text(f"if True:\n    {define} judge(completion, answer): ...\n")
    assert read_signature("own:judge", tmp_path) is None
    with pytest.raises(Mistake, match="no function `other`"):
        read_signature("own:other", tmp_path)
