"""Finds the answers that a reply offers: after its thinking, and by their marks where it has any."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_NUMBER = r"(?:\d{1,3}(?:[, ]\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d+)?"
_TERM = rf"(?:\\?\$|[€£¥])?{_NUMBER}(?:[A-Za-z]+|π)?(?:\^-?\d+)?!?(?<!\d!)"
_LATEX = r"\\[A-Za-z]+(?:\{(?:[^{}]|\{[^{}]*\})*\})+"
# A dollar sign opens a formula only by Pandoc's rule, which leaves prices alone.
_FORMULA = r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\([^\n]+?\\\)|(?<![\\\d])\$(?!\s)(?:\\\$|[^$\n])+?(?<![\s\\])\$(?![\d<])"
_ARITHMETIC = rf"(?:(?<![\w)])[-−])?(?<![\w.]){_TERM}(?: \d+/\d+)?(?: ?[-+*/×÷:^] ?-?{_TERM})*"
_SCALE = r"(?: ?%| (?:percent|thousand|million|billion|trillion)\b)?"
_VALUE = re.compile(rf"(?:{_FORMULA}|-?\d*(?:{_LATEX})+|{_ARITHMETIC}){_SCALE}", re.DOTALL)
_ALTERNATIVE = re.compile(r"(?:[ *]+[a-z]+){0,2}[,*]* \(?or(?: [a-z]+){0,3}[ *]+|[,*]* and[ *]+")
_LINE_MARK = re.compile(
    r"(?P<hashes>(?<!#)####(?!#)(?![ *]*(?:final )?answer))[ \t]*"
    r"|\banswer[*_}]*:[*_}\s]*|(?P<phrase>\banswers? (?:is|are)\b)[:*\s]*(?:about |approximately )?",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\n|[.!](?=[*\s]|$)")
_HEADING = re.compile(r"\d+[.):] +\S")
_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{2,}")


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False
    starts_in_thinking: bool = False  # the chat template has written the `<think>`

    @property
    def after_thinking(self) -> str | None:
        """Returns the text after the thinking, or None if the thinking never ends."""
        _, closed, rest = self.text.rpartition("</think>")
        return None if "<think>" in rest or (self.starts_in_thinking and not closed) else rest

    @property
    def thinking(self) -> str:
        """Returns the thinking without its tags, even if it never ends."""
        thought = self.text if self.after_thinking is None else self.text.rpartition("</think>")[0]
        return thought.split("<think>", 1)[-1].strip()


Offer = tuple[str, ...]  # the ways to read one answer


class _Mark(NamedTuple):
    start: int
    offers: list[Offer]
    is_phrase: bool = False


def offered_answers(reply: Reply) -> list[Offer]:
    """Returns all that a reply marks as its answer; without a mark, its last value, unless it was truncated."""
    if (text := reply.after_thinking) is None:
        return []
    return marked_answers(text, reply.truncated) or ([] if reply.truncated else _unmarked(text))


def marked_answers(text: str, truncated: bool = False) -> list[Offer]:
    marks = sorted([*_boxes(text), *_tags(text, truncated), *_line_marks(text, truncated)])
    # Working often says "the answer is" of a part, so the phrase counts only after the last formal mark.
    last = max((mark.start for mark in marks if not mark.is_phrase), default=0)
    return list(dict.fromkeys(o for mark in marks if not mark.is_phrase or mark.start >= last for o in mark.offers))


def _boxes(text: str) -> Iterator[_Mark]:
    opened: list[re.Match[str]] = []
    for brace in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text):
        if brace[1] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (box := opened.pop())[1]:
            content = text[box.end() : brace.start()].strip()
            if content and not _has_box(content):
                yield _Mark(box.start(), [(content,)])
    for bare in re.finditer(r"\\boxed +([^\s{$]+?)\.?(?=[\s$]|\\\))", text):
        yield _Mark(bare.start(), [(bare[1],)])


def _tags(text: str, truncated: bool) -> Iterator[_Mark]:
    for tag in re.finditer(r"<answer>((?:(?!<answer>).)*?)(</answer>|\Z)", text, re.DOTALL):
        content = tag[1].strip()
        if content and (tag[2] or not truncated) and not marked_answers(content):
            yield _Mark(tag.start(), _stated(content, is_last=True) or _unmarked(content))


def _line_marks(text: str, truncated: bool) -> Iterator[_Mark]:
    for mark in _LINE_MARK.finditer(text):
        formula = _VALUE.match(text, mark.end())
        end = _SENTENCE_END.search(text, formula.end() if formula else mark.end())
        if truncated and not (end and text[end.start() :] != "."):  # more digits may have been on their way
            continue
        stop = end.start() if end else len(text)
        statement, rest = text[mark.end() : stop].partition("</answer>")[0], text[stop:]
        if _has_box(statement) or (mark["hashes"] and _HEADING.match(text, mark.end()) and "\n" in rest.strip()):
            continue
        is_last = not truncated and not re.search(r"\d|\\boxed", rest)
        if offers := _stated(statement.strip(), is_last):
            yield _Mark(mark.start(), offers, bool(mark["phrase"]))


def _stated(statement: str, is_last: bool) -> list[Offer]:
    """Returns the answers after a mark, or none if the mark is a heading with working under it."""
    bare = statement.strip("* ")
    values = list(_VALUE.finditer(bare))
    if bare and _is_formula(bare) and not (len(values) > 1 and _ALTERNATIVE.search(bare)):
        unit = len(values) == 1 and re.fullmatch(rf"{re.escape(values[0][0])} [A-Za-z]", bare)
        return [(bare, values[0][0])] if unit else [(bare,)]
    if not values:
        return [(bare,)] if is_last and 0 < len(bare.split()) <= 4 else []
    if values[0].start() > 0:
        return _last_values(bare) if is_last else []
    run = _run_of_alternatives(bare, values)
    aside = re.match(r"[^=\d]*?(?:\(|\b(?:because|since|as)\b)", bare[run[-1].end() :])
    if len(run) == len(values) or aside or (is_last and "=" not in bare[run[-1].end() :]):
        return [(value[0],) for value in run] if len(run) > 1 else [(run[0][0], *[bare] * (len(values) == 1))]
    return _last_values(bare) if is_last else []


def _unmarked(text: str) -> list[Offer]:
    whole = text.strip().rstrip(".")
    if "\n" not in whole and (_is_formula(whole) or not _VALUE.search(whole)):
        return _stated(whole, is_last=True)
    return _last_values(text)


def _last_values(text: str) -> list[Offer]:
    run = _run_of_alternatives(text, list(_VALUE.finditer(text))[::-1])
    return [(value[0],) for value in reversed(run)]


def _run_of_alternatives(text: str, values: list[re.Match[str]]) -> list[re.Match[str]]:
    """Returns the first of `values`, and those that "or", "and" or a list's commas join to it."""
    run, commas = values[:1], 0
    for value in values[1:]:
        between = text[min(value.end(), run[-1].end()) : max(value.start(), run[-1].start())]
        if between != ", " and not _ALTERNATIVE.fullmatch(between):
            break
        commas += between == ", "
        run.append(value)
    return run[:1] if len(run) == 2 and commas else run  # one comma is no list: "On day 3, 42 are left"


def _is_formula(text: str) -> bool:
    return not _WORD.search(re.sub(rf"{_FORMULA}|{_LATEX}|sqrt|sin|cos|tan|log|ln|pi", "", text, flags=re.DOTALL))


def _has_box(text: str) -> bool:
    return "\\boxed" in text or "\\fbox" in text
