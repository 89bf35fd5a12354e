import json

import pytest
from benchmarks.gsm8k_learning import table
from scipy.stats import binomtest
from tests.support.runs import step_rows, write_run

from rollcall.cli.main import main

pytestmark = pytest.mark.slow


def evaluation(right):
    return [{"prompt_index": n, "messages": ["?"], "answer": n, "reward": float(n in right)} for n in range(100)]


def test_a_report_pairs_the_held_out_prompts_before_and_after(tmp_path, capsys):
    rows = step_rows(8)
    rows[0]["eval_initial/reward_mean"], rows[7]["eval/reward_mean"] = 0.2, 0.35
    last = {"samples/eval-000008.jsonl": evaluation(range(5, 40))}
    earlier = {"samples/eval-000004.jsonl": evaluation(())}
    write_run(
        tmp_path / "runs/a", {"lr": 1}, rows, {"samples/eval-000000.jsonl": evaluation(range(20))} | earlier | last
    )
    write_run(tmp_path / "runs/b", {"lr": 2}, rows, earlier | last)  # its starting model was not scored
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "report")]) == 0

    (found,) = json.loads((tmp_path / "report/report.json").read_text())["learning"]
    change = found["change"]
    assert (found["jobs"], found["prompts"], found["steps"], change["up"], change["down"]) == (["a"], 100, 8, 20, 5)
    assert change["p"] == pytest.approx(binomtest(5, 25).pvalue)
    assert change["difference"] == pytest.approx({"estimate": 0.15, "low": 0.0549, "high": 0.2451}, abs=1e-3)
    page = (tmp_path / "report/report.html").read_text()
    for shown in (capsys.readouterr().out, page, (tmp_path / "report/report.md").read_text()):
        assert "100 held-out prompts, before and after 8 steps: accuracy 0.200 → 0.350" in shown
    assert "Held-out reward" in page


def test_prompts_that_all_move_alike_get_no_interval(tmp_path, capsys):
    rows = step_rows(8)
    rows[0]["eval_initial/reward_mean"], rows[7]["eval/reward_mean"] = 0, 1
    files = {"samples/eval-000000.jsonl": evaluation(())[:2], "samples/eval-000008.jsonl": evaluation((0, 1))[:2]}
    write_run(tmp_path / "runs/a", {"lr": 1}, rows, files)
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path / "report")]) == 0
    assert "accuracy 0.000 → 1.000; 2 up, 0 down; p = 0.5" in capsys.readouterr().out


def test_a_gain_in_form_is_told_from_one_in_working():
    def sample(completion, reward=0, truncated=False):
        own = {"completion": completion, "completion_ids": [0], "reward": reward, "truncated": truncated}
        return own | {"answer": "3 * 400 = 1200\n#### 1,200"}

    right = sample("So\n#### 1200", 1)
    pairs = [
        (sample("It is 1,200.0 from 3"), right),
        (sample("#### Step 3 and", truncated=True), right),
        (right, sample("The answer is: 12, 00")),
    ]
    rows = {line.split("|")[1].strip(): line.split("|")[2:5] for line in table(pairs)[2:-2]}
    assert [float(cell) for cell in rows["right"]] == [3, 0.333, 0.667]
    assert [float(cell) for cell in rows["working: has the right number anywhere"]] == [3, 0.667, 0.667]
    assert [float(cell) for cell in rows["working: right, where both finished"]] == [2, 0.5, 0.5]
    assert [float(cell) for cell in rows["form: marks its answer"]] == [3, 0.333, 1]
    assert rows["working: right, where both marked it"][0] == " 1 "
    assert table(pairs)[-1].startswith("2 became right, of which 1 already had the number. 1 became wrong, of which 0")
    failed = (right, sample("So", None) | {"failure": "the reward raised"})
    assert table([*pairs, failed]) == [*table(pairs), "Left out, since a sample failed and has no score: 1."]
