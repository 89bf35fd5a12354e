"""Each held-out set and each pass@k is judged on its own."""

import itertools

import pytest
from tests.support.runs import PROVENANCE, evaluation, write_run

from rollcall.evidence.gates.judge import judge_gate
from rollcall.spec.eval_sets import pass_at

PAIRED = {"kind": "paired", "baseline": {"lr": 1}, "candidate": {"lr": 2}}
SETS = {"large": {"data": {"path": "large.jsonl"}}, "small": {"data": {"path": "small.jsonl"}}}


def arm(root, lr, rows_of, settings, metrics=(), **spec):
    folders = []
    for seed in range(3):
        steps = [{"step": step} for step in range(6)]
        steps[-1] |= dict.fromkeys(metrics, lr + seed / 100)
        files = {"samples/eval-000006.jsonl": rows_of(seed)}
        folders.append(write_run(root / f"{lr}-{seed}", {"lr": lr, "seed": seed} | settings, steps, files, **spec))
    return folders


def of_sets(large, small, failed=()):
    def rows(seed):
        sets = {"large": evaluation(range(large + seed), 200), "small": evaluation(range(small), 30, failed)}
        return [row | {"source": name} for name, its in sets.items() for row in its]

    return rows


def higher(metric):
    return PAIRED | {"kind": "metrics", "min-steps": 6, "require": [{"metric": metric, "is": "higher"}]}


def test_pass_at_k_is_the_share_of_draws_with_a_right_reply():
    for right, k in itertools.product(range(7), range(1, 7)):
        draws = list(itertools.combinations(range(6), k))
        assert pass_at(k, 6, right) == pytest.approx(sum(min(draw) < right for draw in draws) / len(draws))


@pytest.mark.parametrize(
    ("candidate", "verdict", "words"),
    [
        (of_sets(160, 20), "pass", "large: significantly better"),
        (of_sets(160, 5), "fail", "small: significantly worse"),
        (of_sets(100, 20), "inconclusive", "no significant"),
        (of_sets(160, 20, failed=range(3)), "inconclusive", "3 of 30 held-out small"),
    ],
)
def test_a_large_set_hides_nothing_of_a_small_one(tmp_path, candidate, verdict, words):
    settings = {"eval": {"sets": SETS}}
    report = judge_gate(PAIRED, arm(tmp_path, 1, of_sets(100, 20), settings) + arm(tmp_path, 2, candidate, settings))
    assert (report.verdict, words in report.comparisons[0].conditions[-1].figures) == (verdict, True)


def test_a_higher_mean_does_not_hide_a_lower_pass_at_k(tmp_path):
    def once_each(_):
        return [row for right in (range(200), (), (), ()) for row in evaluation(right)]

    settings = {"eval": {"data": {"path": "a.jsonl"}, "pass-at": [1, 4]}}
    names = ["eval/pass_at_4", "eval/reward_mean"]
    folders = arm(tmp_path, 1, once_each, settings, names)
    folders += arm(tmp_path, 2, lambda _: evaluation(range(120)) * 4, settings, names)
    report = judge_gate(PAIRED, folders)
    assert report.verdict == "fail"
    assert report.comparisons[0].conditions[-1].values == {"tests": 2}
    assert [judge_gate(higher(name), folders).verdict for name in names] == ["fail", "pass"]


def test_a_gate_on_one_set_allows_for_how_few_its_problems_are(tmp_path):
    settings, names = {"eval": {"sets": SETS}}, ["eval/small/reward_mean", "eval/large/reward_mean"]
    folders = arm(tmp_path, 1, of_sets(100, 20), settings, names) + arm(tmp_path, 2, of_sets(160, 21), settings, names)
    assert [judge_gate(higher(name), folders).verdict for name in names] == ["inconclusive", "pass"]


@pytest.mark.parametrize(("content", "verdict"), [("d" * 64, "pass"), ("e" * 64, "inconclusive")])
def test_mixes_are_compared_by_content_wherever_their_copies_lie(tmp_path, content, verdict):
    folders = []
    for lr, right, its_content in ((1, 100, "d" * 64), (2, 160, content)):
        known = PROVENANCE | {"paths": {"data.mix.0": "code/"}, "contents": {"data.mix.0": its_content}}
        settings = {"data": {"mix": [{"path": f"/snapshots/{lr}/code"}]}, "eval": {"sets": SETS}}
        folders += arm(tmp_path, lr, of_sets(right, 20), settings, provenance=known)
    assert judge_gate(PAIRED, folders).verdict == verdict
