"""The order of prompts depends on the seed alone, and a mix keeps to its weights."""

import random
from collections import Counter

import pytest

from rollcall_runner.tasks.prompt_order import MixOrder, PromptOrder


def test_each_epoch_visits_each_prompt_once_whichever_step_it_starts_from():
    def order(seed=0):
        return PromptOrder(list(range(8)), seed=seed, shuffle=True)

    unbroken = order()
    seen = [prompt for step in range(8) for prompt in unbroken.run(3 * step, 3)]
    assert [sorted(seen[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert seen[:8] != seen[8:16]
    assert [prompt for step in range(8) for prompt in order().run(3 * step, 3)] == seen
    assert order(seed=1).run(0, 3) != seen[:3]


def test_the_order_is_the_one_that_stored_checkpoints_count_on():
    order, second_epoch = PromptOrder("abcdefgh", 3, True), list("abcdefgh")
    random.Random("3/1").shuffle(second_epoch)
    assert order.run(8, 8) == second_epoch
    assert order.spares("2+0", 3) == random.Random("3/2+0").sample("abcdefgh", 3)
    assert order.spares("2+0", 9) == random.Random("3/2+0").choices("abcdefgh", k=9)


@pytest.mark.parametrize("weights", [[3, 1, 1], [0.1, 0.7, 0.2], [1, 100, 0.37]])
def test_a_mix_keeps_its_shares_and_resumes_anywhere(weights):
    def order():
        return MixOrder(
            [[(source, row) for row in range(size)] for source, size in enumerate((5, 40, 2))], weights, 0, True
        )

    unbroken = order().run(0, 200)
    for start in range(0, 190, 13):
        assert order().run(start, 10) == unbroken[start : start + 10]
        counts = Counter(source for source, _ in unbroken[:start])
        assert all(abs(counts[n] - start * weight / sum(weights)) <= 1.5 for n, weight in enumerate(weights))
    visits = [Counter(unbroken)[1, row] for row in range(40)]
    assert max(visits) - min(visits) <= 1
    spares = Counter(source for source, _ in order().spares("0+0", 1000))
    assert spares[1] / 1000 == pytest.approx(weights[1] / sum(weights), abs=0.05)
