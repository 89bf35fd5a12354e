"""Decides whether two answers are mathematically equal. math-verify parses them, and compares all but numbers."""

from __future__ import annotations

import functools
import itertools
import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

LONGEST_ANSWER = 2000  # characters
_SECONDS = 5
# A decimal stands for a value if it is right to six places and to about five digits, so 0.333333 is 1/3.
_ABSOLUTE, _RELATIVE = Fraction(5, 10**7), Fraction(5, 10**5)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT_SYMBOLS = "nm|mm|cm|km|mg|kg|ml|ft|in|yd|mi|lb|oz|ms|hr|am|pm|sq|st|nd|rd|th|Hz|eV|kJ|kW|Pa"
_UNIT = re.compile(
    r"(?<=[\w})\]])(?:[\s/]*\\(?:text|mbox|mathrm|textrm)\s*\{(?!\s*[ie]\s*\})[^{}\d]*\}(?:\^\{?-?\d\}?)?"
    r"|\s*(?:\^\s*\{?\\circ\}?|°)\s*[CF]?"
    rf"|(?:\s*(?<![A-Za-z\\])(?:{_UNIT_SYMBOLS}|lbs|hrs|mph)|[\s/]+(?!abcd?\b|inf|sqrt)[A-Za-z](?=[a-z]*[aeiouy])"
    r"[a-z]{2,})(?:\^\{?-?\d\}?|[²³]|/[a-z]+)?\.?)$"
)
_NOISE = r"\\[()\[\]]|\\?\$|[€£¥]|\*\*(?!\d)|^\*\*|\\!|\\displaystyle|\\(?:left|right)(?![a-z])\.?"
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)")


class _Reading(NamedTuple):
    formula: str
    unit: str
    is_percent: bool


def same_answer(right: str, given: str) -> bool:
    if len(given) > LONGEST_ANSWER:
        return False
    one, other = _read(right), _read(given)
    if _is_symbol(one.unit) and _is_symbol(other.unit) and one.unit != other.unit:
        return False
    pairs = itertools.product(_formulas(one, other, is_right=True), _formulas(other, one, is_right=False))
    return any(_same_formula(*pair) for pair in pairs)


def is_list(answer: str) -> bool:
    """Says whether an answer holds several values, as the roots `3, 5` do."""
    return bool(re.search(r"[,;]|\\pm|\b(?:and|or)\b", _read(answer).formula))


@functools.lru_cache(maxsize=4096)
def _read(answer: str) -> _Reading:
    text = re.sub(_NOISE, "", answer.replace("\\\\", "\0").replace("−", "-")).replace("\0", "\\\\")
    text = re.sub(r"(?<!\\)\\[,;: ]|\\q?quad|~", " ", text).replace("{,}", ",").replace("**", "^")
    text = text.replace("×", "\\times ").replace("÷", "\\div ").replace("π", "\\pi ").strip().removesuffix(".")
    text = re.sub(r"^\\(?:text|textbf|mathbf|mathrm)\s*\{([^{}]*)\}$", r"\1", text).strip()
    unit = ""
    while (found := _UNIT.search(text)) and re.search(r"[\d\\]", text[: found.start()]):
        text, unit = text[: found.start()].rstrip(), f"{found[0]} {unit}"
    unit = re.sub(r"\\(?:text|mbox|mathrm|textrm)|[\s{}.]", "", unit)
    text, percent = re.subn(r"\s*\\?%$", "", text)
    if re.fullmatch(r"(?:[^,\d]*=)?\s*-?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?", text):
        text = re.sub(r"[, ]", "", text)
    return _Reading(text, unit, bool(percent) or unit.startswith("percent"))


def _is_symbol(unit: str) -> bool:
    """Says whether a unit is a symbol. Words for a unit vary too much to be compared."""
    return bool(re.fullmatch(rf"[mgs]|{_UNIT_SYMBOLS}", unit)) and unit != "hr"


def _formulas(reading: _Reading, other: _Reading, is_right: bool) -> list[str]:
    """Lists an answer's meanings: `x = 50\\%` is 50 or 0.5, unless the other is an equation or a percentage too."""
    formula = reading.formula
    sides = re.split(r"(?<![<>!\\])=|\\approx|≈", formula)
    if len(sides) > 1 and "=" not in other.formula and not is_list(formula):
        is_assignment = re.fullmatch(r"\s*\\?[A-Za-z]+(?:_\{?\w+\}?)?(?:\([^()]*\))?\s*", sides[0])
        formula = _read(sides[-1]).formula if is_assignment or not is_right else formula
    formulas = [formula]
    if exponent := re.fullmatch(r"([-+]?[\d.]+)[eE]([-+]?)(\d+)", formula):
        with_euler = re.fullmatch(r"-?\d+e[-+][1-9]", formula)  # 2e-1 may be twice Euler's number, less one
        formulas = [f"{exponent[1]} \\times 10^{{{exponent[2]}{int(exponent[3])}}}"]
        formulas += [formula.replace("e", " \\cdot e ")] if with_euler else []
    if reading.is_percent and not other.is_percent:
        formulas += [f"\\frac{{{each}}}{{100}}" for each in formulas]
    if (scale := _scale(reading.unit)) != _scale(other.unit):
        scaled = [f"({each}) \\times 10^{{{scale}}}" for each in formulas] if scale else formulas
        formulas = scaled if _scale(other.unit) else formulas + scaled
    return formulas


def _scale(unit: str) -> int:
    return next((power for word, power in _SCALES.items() if unit.startswith(word)), 0)


def _same_formula(right: str, given: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(right) and _PLAIN_NUMBER.fullmatch(given):  # most answers, and they need no SymPy
        return _is_close(Fraction(right), Fraction(given))
    words = [re.sub(r"[\s()]", "", text) for text in (right, given)]
    if all(re.fullmatch(r"[A-Za-z]{3,}", word) for word in words) and words[0].lower() == words[1].lower():
        return True
    return "".join(right.split()) == "".join(given.split()) != "" or _same_parsed(right, given)


def _is_close(one: Any, other: Any) -> bool:
    return bool(abs(one - other) <= min(_ABSOLUTE, _RELATIVE * abs(one)))


@functools.lru_cache(maxsize=4096)
def _same_parsed(right: str, given: str) -> bool:
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    one, other = _parse(right), _parse(given)
    try:
        return one is not None and other is not None and timeout(_SECONDS)(_same_expression)(one, other)
    except (Exception, TimeoutException):  # SymPy raises all kinds of errors on what a model writes
        return False


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> Any:
    """Parses a formula. math-verify's own removal of units is off, since it takes the `t` of `2t` for one."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    kept = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    config = LatexExtractionConfig(boxed_match_priority=-1, normalization_config=kept)
    formula = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", formula)
    parsed = parse(f"$${formula}$$", [config], "no_fallback", "first_match", parsing_timeout=_SECONDS)
    return parsed[0] if parsed else None


def _same_expression(right: Any, given: Any) -> bool:
    import sympy
    from math_verify.grader import sympy_expr_eq

    if all(isinstance(each, sympy.Expr) and each.is_number and each.evalf().is_finite for each in (right, given)):
        decimals = {
            number: sympy.Rational(str(number)) for each in (right, given) for number in each.atoms(sympy.Float)
        }
        one, other = (each.xreplace(decimals).doit() for each in (right, given))
        if decimals:
            return one == other or _is_close(one.evalf(30), other.evalf(30))
        gap = one - other
        return gap == 0 if gap.is_Rational else bool(abs(gap.evalf(30)) <= abs(one.evalf(30)) / 10**60 or gap.equals(0))
    # math-verify rounds to a fixed number of places, so it needs as many more as the smallest number has zeros.
    zeros = max([0, *(_leading_zeros(part) for each in (right, given) for part in sympy.preorder_traversal(each))])
    return sympy_expr_eq(right, given, float_rounding=6 + zeros, numeric_precision=15 + zeros)


def _leading_zeros(part: Any) -> int:
    import sympy

    size = abs(part.evalf()) if isinstance(part, sympy.Expr) and part.is_number else 0
    return math.floor(-sympy.log(size, 10).evalf()) if isinstance(size, sympy.Float) and 0 < size < 1 else 0
