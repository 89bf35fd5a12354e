"""Implements the `math`, `exact` and `length-penalty` rewards, and reads the right answers of the first two."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from rollcall.spec import UserError
from rollcall_runner.tasks.rewards.final_answer import Offer, Reply, marked_answers, offered_answers
from rollcall_runner.tasks.rewards.math_equality import LONGEST_ANSWER, is_list, same_answer

if TYPE_CHECKING:  # a worker has no use for the readers of data
    from rollcall_runner.tasks.data.dataset import Problem

_MOST_OFFERS = 16
_MOST_WORDS = 6
_OWN_REWARD = "or use a reward of your own."


def exact_reward(reply: Reply, problem: Problem) -> float:
    texts = {text.strip() for text in (reply.text, reply.after_thinking) if text is not None}
    return float(bool(texts & set(exact_answers(problem))) and reply.after_thinking is not None)


def length_penalty(length: int, limit: int, overlong_buffer: float | None = None) -> float:
    """Computes DAPO's soft overlong punishment, from 0 to -1 over a buffer that defaults to a fifth of the limit."""
    buffer = overlong_buffer or limit / 5
    return max(-1.0, min(0.0, (limit - buffer - length) / buffer))


def math_reward(reply: Reply, right_answers: list[str], answer_mark: str = "", cut_is_wrong: bool = False) -> float:
    if cut_is_wrong and reply.truncated:
        return 0.0
    if answer_mark:
        text = reply.after_thinking or ""
        marks = [*re.finditer(re.escape(answer_mark), text, re.IGNORECASE)]
        reply = Reply(text[marks[-1].start() :] if marks else "", reply.truncated)
    offers = offered_answers(reply)
    return float(any(_offers_only(right, offers) for right in right_answers))


def _offers_only(right: str, offers: list[Offer]) -> bool:
    """Says whether a reply offers only the right answer. Several earn nothing, unless it is the list of them."""
    if not 0 < len(offers) <= _MOST_OFFERS:
        return False
    if all(any(same_answer(right, reading) for reading in offer) for offer in offers):
        return True
    return len(offers) > 1 and is_list(right) and same_answer(right, ", ".join(offer[0] for offer in offers))


def exact_answers(problem: Problem) -> list[str]:
    if not problem.spellings:
        keys = ", ".join(f"`{key}`" for key in problem.answer) if isinstance(problem.answer, dict) else ""
        fix = f"Name one of its keys, {keys}, as in `answer-key: COLUMN.KEY`," if keys else "Write it as text,"
        raise UserError(f"{problem.place}: the answer is no text, number or list of them. {fix} {_OWN_REWARD}")
    return problem.spellings


def math_answers(problem: Problem) -> list[str]:
    answer, place = problem.answer, problem.place
    if isinstance(answer, list) and len({each for each in answer if isinstance(each, int | float)}) > 1:
        fix = 'Write one text, "3, 5", if all are asked for; or texts, ["3", "5"], if any will do.'
        raise UserError(f"{place}: the answer {answer!r:.60} is a list of numbers, which may mean either. {fix}")
    if problem.decimal_comma and isinstance(answer, str) and re.fullmatch(r"[-+]?[\d. ]*\d,\d+", answer):
        fix = "Write a decimal with a point, thousands without a separator, and a list with a space after each comma."
        raise UserError(f"{place}: in a file with semicolons, the comma of `{answer}` may be a decimal one. {fix}")
    try:
        return [_final_part(spelling) for spelling in exact_answers(problem)]
    except ValueError as error:
        fix = f"Give the final answer alone, or mark it with \\boxed{{}} or ####; {_OWN_REWARD}"
        raise UserError(f"{place}: `math` cannot read the answer {answer!r:.80}: {error}. {fix}") from error


@functools.lru_cache(maxsize=65536)
def _final_part(answer: str) -> str:
    """Extracts the marked answer from a whole solution, as GSM8K and MATH give one."""
    _, hashes, final = answer.rpartition("####" if "####" in answer else "\nA:")
    if not hashes or "\n" in final.strip() or "\\boxed" in final:
        marked = marked_answers(answer)
        final = ", ".join(offer[0] for offer in marked) if marked else answer
    final = final.strip()
    words = re.findall(r"(?<![\\\w{])[A-Za-z]{3,}", re.sub(r"\\text\w*\{[^{}]*\}", "", final))
    is_sentence = len(words) > 1 and re.match("[A-Za-z]", final) and re.search(r"\d.*\.$", final)
    if (
        len(words) > _MOST_WORDS
        or is_sentence
        or re.search(r"=.*\n.*=", final.replace("\\\\\n", "").replace(",\n", ""))
    ):
        raise ValueError("it is prose or working that marks no final answer")
    if len(final) > LONGEST_ANSWER:
        raise ValueError(f"it has over {LONGEST_ANSWER:,} characters")
    braces = re.sub(r"\\.|[^{}]", "", final)
    if braces.count("{") != braces.count("}"):
        raise ValueError("its braces do not match")
    if not re.search(r"\w", re.sub(r"\\(?:boxed|text)", "", final)) and not re.search(r"[<>=∞∅]|\\\{", final):
        raise ValueError("it holds no value")
    return final
