"""Finds LaTeX that a backslash escape has damaged."""

from __future__ import annotations

import re

# The letters that JSON, YAML and Python read as control characters after a backslash.
_ESCAPES = {"\a": "a", "\b": "b", "\x1b": "e", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
_COMMANDS = """
    aleph alpha angle approx arccos arcsin arctan arg ast backslash bar because begin beta bf big bigcap bigcup bigg
    bigl bigr binom bmod boldsymbol bot boxed bullet ell emph emptyset end epsilon equiv eta exists exp fbox forall frac
    framebox nabla newline nmid noindent nonumber notin rangle rbrace rceil rfloor rho right rightarrow rm rvert tfrac
    text{ textbf textit textrm texttt therefore theta tilde times triangle varepsilon varnothing varphi vartheta vdots
    vec vee vert
"""
# A line or an indented word may well begin as these go on, so they count only between dollar signs.
_MATH_COMMANDS = "ne neg neq not nu tan tanh tau to top"


def _after_escape(commands: str) -> str:
    controls = {letter: control for control, letter in _ESCAPES.items()}
    words = (re.escape(controls[name[0]] + name[1:]) + "(?![A-Za-z])" * name[-1].isalpha() for name in commands.split())
    return "|".join(words)


_MATH = _after_escape(_MATH_COMMANDS)
# It finds a formula's last command, since looking for the formula's end from each of them takes quadratic time.
_SWALLOWED = rf"({_after_escape(_COMMANDS)})|\$(?![\s$])[^$\n]*?({_MATH})(?:(?!{_MATH})[^$\n])*(?<!\s)\$"


def swallowed_latex(text: str) -> str | None:
    """Finds the LaTeX command whose backslash was read as an escape, as `\\b` makes a backspace of `\\boxed`."""
    found = re.search(_SWALLOWED, text)
    if not found:
        return None
    damaged = found[1] or found[2]
    return f"\\{_ESCAPES[damaged[0]]}{damaged[1:].rstrip('{')}"
