import pytest
from tests.support.models import tiny_tokenizer

from rollcall.spec import UserError
from rollcall_runner.rl.dataset import Problem
from rollcall_runner.rl.prompts import PromptOrder, tokenize

PROBLEMS = [Problem(f"a:{n}", [{"role": "user", "content": text}], "") for n, text in enumerate(["x" * 50, "Hi"], 1)]


@pytest.mark.slow
def test_the_chat_template_is_applied_and_long_prompts_are_left_out():
    tokenizer = tiny_tokenizer()
    (prompt,) = tokenize(PROBLEMS, tokenizer, max_prompt_len=5)
    assert (prompt.index, tokenizer.decode(prompt.ids)) == (1, "<user>Hi<eos><assistant>")
    with pytest.raises(UserError, match="the shortest has 5 tokens"):
        tokenize(PROBLEMS, tokenizer, max_prompt_len=4)


@pytest.mark.slow
def test_a_model_without_a_template_gets_plain_text():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    assert tokenizer.decode(tokenize(PROBLEMS, tokenizer, 5)[0].ids) == "Hi"


def test_each_epoch_visits_each_prompt_once_whichever_step_it_starts_from():
    def order(seed=0):
        return PromptOrder(list(range(8)), per_step=3, seed=seed, shuffle=True)

    unbroken = order()
    seen = [prompt for step in range(8) for prompt in unbroken.for_step(step)]
    assert [sorted(seen[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert seen[:8] != seen[8:16]
    assert [prompt for step in range(8) for prompt in order().for_step(step)] == seen
    assert order(seed=1).for_step(0) != seen[:3]
