import json

import pytest

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import DataSource


@pytest.mark.parametrize(
    ("row", "key", "column"),
    [
        ({"prompt": "1 + 1?", "reward_model": {"ground_truth": "2"}}, "answer-key", "reward_model.ground_truth"),
        ({"Problem": "1 + 1?", "answer": "2"}, "prompt-key", "Problem"),
    ],
)
def test_the_advice_for_a_missing_column_works(tmp_path, row, key, column):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=f"Set `data.{key}: {column}`"):
        load_problems(DataSource.of({"path": "rows.jsonl"}), tmp_path)
    (problem,) = load_problems(DataSource.of({"path": "rows.jsonl", key: column}), tmp_path)
    assert (problem.messages[0]["content"], problem.answer) == ("1 + 1?", "2")
