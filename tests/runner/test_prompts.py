from rollcall_runner.rl.prompts import PromptOrder


def test_each_epoch_visits_each_prompt_once_whichever_step_it_starts_from():
    def order(seed=0):
        return PromptOrder(list(range(8)), per_step=3, seed=seed, shuffle=True)

    unbroken = order()
    seen = [prompt for step in range(8) for prompt in unbroken.for_step(step)]
    assert [sorted(seen[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert seen[:8] != seen[8:16]
    assert [prompt for step in range(8) for prompt in order().for_step(step)] == seen
    assert order(seed=1).for_step(0) != seen[:3]
