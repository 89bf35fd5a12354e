"""Reads `"\\ud83d\\ude00"`, as JSON writes an emoji. libyaml refuses each half of such a pair."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import yaml

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PAIR = r"{0}u[dD][89abAB][0-9a-fA-F]{{2}}{0}u[dD][c-fC-F][0-9a-fA-F]{{2}}"
_ESCAPED_PAIR = _PAIR.format(r"\\")


def events_of(text: str) -> Callable[[], Any]:
    """Gives the next event at each call. A pair's backslashes are hidden from libyaml, which keeps every column."""
    if not re.search(_ESCAPED_PAIR, text):
        return _Loader(text).get_event
    used = set(text)
    mask = next(each for each in map(chr, itertools.count(0xF0000)) if each not in used)
    masked = re.sub(rf"\\\\|({_ESCAPED_PAIR})", lambda found: (found[1] or "").replace("\\", mask) or found[0], text)
    next_event, masked_pair = _Loader(masked).get_event, re.compile(_PAIR.format(mask))

    def restored() -> Any:
        event = next_event()
        if type(event) is yaml.ScalarEvent:

            def meant(found: re.Match[str]) -> str:
                written = found[0].replace(mask, "\\")
                return str(json.loads(f'"{written}"')) if event.style == '"' else written

            event.value = masked_pair.sub(meant, event.value)
        return event

    return restored
