from rollcall_runner.tasks.prompts import PromptOrder


def test_each_epoch_visits_each_prompt_once_whichever_step_it_starts_from():
    def order(seed=0):
        return PromptOrder(list(range(8)), seed=seed, shuffle=True)

    unbroken = order()
    seen = [prompt for step in range(8) for prompt in unbroken.run(3 * step, 3)]
    assert [sorted(seen[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert seen[:8] != seen[8:16]
    assert [prompt for step in range(8) for prompt in order().run(3 * step, 3)] == seen
    assert order(seed=1).run(0, 3) != seen[:3]
