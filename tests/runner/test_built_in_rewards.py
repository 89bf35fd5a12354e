"""What `math` and `exact` pay for, with right answers as files spell them."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcall.spec import UserError
from rollcall_runner.tasks.data.dataset import load_problems
from rollcall_runner.tasks.data.sources import DataSource
from rollcall_runner.tasks.rewards import built_in
from rollcall_runner.tasks.rewards.built_in import exact_reward
from rollcall_runner.tasks.rewards.final_answer import Reply
from rollcall_runner.tasks.rewards.row_checks import row_check

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"
# math-verify keeps its own time limit with SIGALRM, which pytest-timeout would use too.
pytestmark = pytest.mark.timeout(600, method="thread")


def problems_in(text, name="a.jsonl"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        return load_problems(DataSource(name, "train", "prompt", "answer"), Path(folder))


def math_reward(reply, row):
    return built_in.math_reward(reply, built_in.math_answers(row))


def problem(answer):
    return problems_in(json.dumps({"prompt": "?", "answer": answer}))[0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("48/2 = <<48/2=24>>24 in May.\n#### 72", ["72", "72.0", r"72 \text{ clips}", "48 + 24 = 72"], ["24", "-72"]),
        ("#### 1,200", ["1200", "1,200", r"1{,}200", r"1\,200", r"\$1,\!200"], ["200", "1.2", "1, 200"]),
        (r"1.6 \times 10^{-19}", [r"16 \cdot 10^{-20}", "1.6e-19", r"1.6\times10^{-19}\,\mathrm{C}"], ["3.2e-19", "0"]),
        ("0.0000001", ["10^{-7}", "1e-7"], ["0.0000003", "0"]),
        (4e-05, ["0.00004", r"4 \times 10^{-5}"], ["0.00005", "4"]),
        ("3.2e8", [r"3.2 \times 10^{8}", "320,000,000", r"320 \text{ million}"], ["3.2", "320000001"]),
        (r"\frac{1}{3^{40}}", [r"\frac{1}{9^{20}}"], [r"\frac{1}{3^{41}}", "0"]),
        ("2^{200}", ["4^{100}"], ["2^{200} + 1"]),
        (r"\frac{1}{3}", ["0.333333", "1/3", r"\dfrac13"], ["0.33", "0.3334"]),
        ("1234567.1", ["1,234,567.10"], ["1234567.2"]),
        (r"\frac{\sqrt{2}}{2}", [r"\frac{1}{\sqrt2}", "0.7071068"], [r"\sqrt{2}"]),
        (r"e^{-50}", [r"\frac{1}{e^{50}}"], ["e^{-51}"]),
        ("(0.0000001, 2)", ["(0.0000001, 2)"], ["(0.0000002, 2)", "(2, 0.0000001)"]),
        (r"2 \times 10^{-20} x", [r"\frac{2x}{10^{20}}"], [r"3 \times 10^{-20} x"]),
        ("2", ["2", "x = 2", r"2\text{ m}", "2 apples", "2cm"], ["2t", "2 t", "2ab", "2i", r"2\mathrm{i}", r"2\pi"]),
        ("4d", ["4 d", r"4 \cdot d"], ["4"]),
        (r"5\text{ cm}", ["5", r"5 \text{ centimetres}"], [r"5\text{ m}"]),
        (r"\$7.25", ["7.25", r"\$7.25"], ["7"]),
        ("031", ["31"], ["25"]),
        (31.0, ["31"], ["310"]),
        (r"90^\circ", ["90", r"90^{\circ}", "90 degrees"], ["9"]),
        (r"12.5\%", ["12.5", "0.125", r"12.5\%"], [r"0.125\%", "125"]),
        (["4,9"], ["4, 9", "9,4"], ["4.9", "4"]),
        (["7", "seven"], ["7", "Seven"], ["8"]),
        ([r"$m\left(3 m+1\right) / 2$"], [r"\frac{3m^2+m}{2}"], ["2"]),
        ([r"$\left\lceil \frac{m}{5} \right\rceil$"], [r"\lceil \frac{m}{5} \rceil"], [r"\frac{m}{5}"]),
        ("y = 2x + 1", ["y = 1 + 2x", "2x+1"], ["y = 2x", "1"]),
        ("x^2 + y^2 = 1", ["y^2 + x^2 = 1"], ["1"]),
        (r"(-\infty, 3]", [r"\left(-\infty,3\right]"], [r"(-\infty, 3)"]),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\begin{pmatrix}1\\2\end{pmatrix}"], ["1"]),
        (r"1\frac{1}{2}", ["1.5", "1 1/2"], ["0.5"]),
        (r"\text{(C)}", ["C", "(C)", r"\textbf{(C)}"], ["B"]),
        (r"\text{Evelyn}", ["Evelyn"], ["Eve"]),
        (r"We add the two, and find that the whole sum is $\boxed{\frac{3}{4}}$.", ["0.75"], ["3"]),
    ],
)
@pytest.mark.slow
def test_math_tells_equal_values_from_others(answer, right, wrong):
    scores = {text: math_reward(Reply(rf"So it is $\boxed{{{text}}}$."), problem(answer)) for text in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    "text",
    [
        "42",
        "6 * 7 = 42, so she sold 42 clips.",
        "It costs $17 and then $25 more, which makes $42.",
        "On day 3, 42 are left.",
        "We get $x = 42$.",
        "<think>I get \\boxed{17}. No.</think>\nThe answer is 42.",
        "I get \\boxed{17}. No.</think>\n42",
        "\\boxed{42}\nCheck: 42 - 25 = 17.",
        "\\boxed{42}, that is, \\boxed{42.0}",
        "In a \\boxed{}: \\boxed{42}",
        "<answer>42</answer> as 17 + 25 shows",
        "<answer>\nThe total is \\boxed{42} for 17 days.\n</answer>",
        "Answer: 42\nCheck: 42 - 25 = 17.",
        "**Final Answer:** **42** apples (17 + 25)\nDone in 17 steps.",
        "**Answer:**\n\\[ 42 \\]\nsince we had 17.",
        "Answer: 17 + 25 = 42",
        "Answer: 17 apples cost $6.\nSo all cost $42.",
        "Answer: Tom has 17 apples.\nHe buys 25, and has 42.",
        "#### 42\nThe answer is: 42",
        "#### 42\nThat took 17 steps.",
        "#### 1. Add\n17 + 25 = 42",
        "#### Step 17\nThe sum is 42.",
        "The answer is 42 because 17 + 25 makes it so, in 17 ways.",
        "The answer is 17 for one part. In all, \\boxed{42}.",
    ],
)
def test_math_judges_the_final_answer(text):
    assert [math_reward(Reply(text), problem(answer)) for answer in (42, 17)] == [1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(""),
        Reply("<think>Perhaps \\boxed{42}. No, 17"),
        Reply("Perhaps \\boxed{42}.", starts_in_thinking=True),
        Reply("<think>a</think> <think>\\boxed{42}"),
        Reply("<think>\\boxed{42}</think>"),
        Reply("\\boxed{17} \\boxed{42}"),
        Reply("\\boxed{17}. On second thought, after much more work than that, \\boxed{42}"),
        Reply("\\boxed{17 \\text{ or } 42}"),
        Reply("\\boxed{x = 17, x = 42}"),
        Reply("<answer>17</answer><answer>42</answer>"),
        Reply("Answer: 17\nAnswer: 42"),
        Reply("\\boxed{17}\nAnswer: 42"),
        Reply("The answer is 17 or 42."),
        Reply("It is 17 apples or maybe 42 apples."),
        Reply("It may be 1, 17, 42."),
        Reply("It is 42x."),
        Reply("First, 6 * 7 = 42", truncated=True),
        Reply("#### 42", truncated=True),
        Reply("The answer is 42.", truncated=True),
        Reply("\\boxed{42", truncated=True),
        Reply("<answer>42", truncated=True),
    ],
)
def test_math_pays_nothing_without_one_final_answer(reply):
    assert [math_reward(reply, problem(answer)) for answer in (42, 17)] == [0, 0]


@pytest.mark.parametrize("text", ["\\boxed{42}. Now 17", "#### 42\nNext, 17", "The answer is 42. And 17"])
def test_a_cut_reply_counts_by_the_answer_that_it_had_marked(text):
    assert [math_reward(Reply(text, truncated=True), problem(answer)) for answer in (42, 17)] == [1, 0]


def test_several_boxes_may_make_up_a_list():
    replies = [r"\boxed{3} and \boxed{5}", "The roots are 5 and 3.", r"\boxed{3}", r"\boxed{3}, \boxed{5}, \boxed{7}"]
    assert [math_reward(Reply(text), problem("3, 5")) for text in replies] == [1, 1, 0, 0]
    assert math_reward(Reply(r"\boxed{1} and \boxed{200}"), problem("1,200")) == 0


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([*"{}$\\ \n.,=^-7x", "\\boxed{", "####", "Answer:", "<answer>", " or "])), st.booleans()
)
def test_math_scores_any_text(pieces, truncated):
    assert math_reward(Reply("".join(pieces), truncated), problem("123456")) == 0


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        ("42", [" 42\n", "<think>41</think>\n42"], ["42.", "", "<think>42"]),
        ("42.0", ["42", "42.0"], ["42.00"]),
        ("1.10", ["1.10"], ["1.1"]),
        ("true", ["true", "True"], ["1"]),
        ('["Lima", "lima"]', ["Lima", "lima"], ["['Lima', 'lima']", "LIMA"]),
    ],
)
def test_exact_takes_the_answer_as_it_is_written(written, right, wrong):
    (row,) = problems_in(f'{{"prompt": "?", "answer": {written}}}')
    assert [exact_reward(Reply(text), row) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("reward", "answer", "message"),
    [
        ("exact", {"ground_truth": "9"}, "`ground_truth`"),
        ("math", {"ground_truth": "9"}, "`ground_truth`"),
        ("math", [["1"]], "no text, number or list"),
        ("math", [3, 5], "may mean either"),
        ("math", "She sells nine eggs each day and earns eighteen dollars for them.", "prose"),
        ("math", "She has 5 apples.", "prose"),
        ("math", "x = 2 + 3\nx = 5", "working"),
        ("math", "Add them.\n####", "no value"),
        ("math", "\\frac{1}{2", "braces"),
        ("math", "1+" * 1001, "2,000 characters"),
    ],
)
def test_an_answer_that_no_reply_could_match_is_refused(reward, answer, message):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{message}"):
        row_check([reward], Path())(problem(answer))


def test_a_comma_in_a_file_with_semicolons_is_ambiguous():
    half, listed = problems_in("prompt;answer\na;3,5\nb;3, 5\n", "a.csv")
    with pytest.raises(UserError, match=r"a.csv:2: .*`3,5` may be a decimal"):
        built_in.math_answers(half)
    assert math_reward(Reply(r"\boxed{5, 3}"), listed) == exact_reward(Reply("3,5"), half) == 1


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the repository")
def test_math_reads_each_gsm8k_answer():
    for row in load_problems(DataSource("test.jsonl", "test", "question", "answer"), GSM8K):
        number = int(row.answer.rpartition("####")[2].replace(",", ""))
        replies = [row.answer, f"The answer is {number}.", f"The answer is {number + 1}."]
        assert [math_reward(Reply(text), row) for text in replies] == [1, 1, 0]


@pytest.mark.skipif(not (GSM8K / "example_model_solutions.jsonl").exists(), reason="GSM8K's marks are not at hand")
def test_math_agrees_with_the_marks_of_gsm8ks_authors():
    for line in (GSM8K / "example_model_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        right = problem(row["ground_truth"])
        for marked in (each for each in row.values() if isinstance(each, dict)):
            assert math_reward(Reply(marked["solution"]), right) == marked["is_correct"], marked


@pytest.mark.parametrize(
    ("text", "arguments", "score"),
    [
        ("So it is 42.", {"answer_mark": "Answer:"}, 0),
        ("\\boxed{17} is wrong.\nanswer: 42", {"answer_mark": "Answer:"}, 1),
        ("\\boxed{42}, or rather \\boxed{17}", {"answer_mark": "\\boxed"}, 0),
        ("<think>#### 42</think>It is 42.", {"answer_mark": "####"}, 0),
        ("\\boxed{42} and so on", {"answer_mark": "\\boxed"}, 1),
        ("\\boxed{42} and so on", {"cut_is_wrong": True}, 0),
    ],
)
def test_math_can_insist_on_a_mark_and_on_an_end(text, arguments, score):
    assert built_in.math_reward(Reply(text, truncated="so on" in text), ["42"], **arguments) == score
