"""Changes an input a little: as bytes, as lines, or as a tree of values, which gets past the first parser."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

ODD_TEXTS = (
    *("", " ", "x", "0", "-1", "1e9", "nan", "a b", "a:b", "a,b", "a.b.c", "*", "[", "(", "{0}", "%s", "$A", "\\", "'"),
    *("\n", "a\nb", "\0", "\x1b[2J", "\ud83d", "\u2028", "é", "²", "٣", "~nobody-at-all/x", "x" * 300, "9" * 5000),
)
ODD_NUMBERS = (0, 1, -1, 2, 3, 7, 0.5, -0.5, 1e-320, 1e308, 2**31, 2**63, 10**30, 10**400, float("inf"), float("nan"))
ODD_VALUES = (
    None,
    True,
    False,
    [],
    {},
    [None],
    [[]],
    [{}],
    [1],
    ["x"],
    {"x": None},
    {"x": {}},
    *ODD_NUMBERS,
    *ODD_TEXTS,
)
_ODD_BYTES = [text.encode(errors="surrogatepass") for text in (*ODD_TEXTS, "\t", "\r", "\ufeff", "\x85", "[" * 3000)]


def mutate_bytes(content: bytes, random: Random, words: Sequence[bytes] = ()) -> bytes:
    """Cuts, repeats, inserts or overwrites a short run. `words` are the format's own."""
    start = random.randrange(len(content) + 1)
    end = min(len(content), start + random.choice((0, 0, 1, 1, 2, 5, 20)))
    word = random.choice(words or _ODD_BYTES)
    run = content[start:end] * random.choice((2, 50))
    middle = random.choice((b"", run, random.randbytes(1), random.choice(_ODD_BYTES), word, word, word))
    return content[:start] + middle + (content[end:] if random.random() < 0.95 else b"")


def mutate_lines(content: bytes, random: Random, donors: Sequence[bytes] = ()) -> bytes:
    """Drops, moves or repeats a line, or brings one in from a donor."""
    lines = content.split(b"\n")
    line = random.choice(random.choice([content, *donors]).split(b"\n"))
    if random.random() < 0.5:
        del lines[random.randrange(len(lines))]
    if random.random() < 0.8:
        lines.insert(random.randrange(len(lines) + 1), line)
    return b"\n".join(lines)


def containers(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutate_tree(value: Any, random: Random, new_value: Callable[[Any], Any] | None = None) -> Any:
    """Replaces, removes, renames or repeats one part. `new_value` makes a plausible value for a key."""
    root = [copy.deepcopy(value)]
    parts = [(each, key) for each in containers(root) for key in (each if type(each) is dict else range(len(each)))]
    parent, key = random.choice(parts)
    other, its_key = random.choice(parts)
    match random.randrange(10):
        case 0 if parent is not root:
            del parent[key]
        case 1 if parent is not root and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        case 1 if isinstance(parent, dict):
            parent[random.choice((str(its_key), random.choice(ODD_TEXTS)))] = parent.pop(key)
        case 2:
            parent[key] = copy.deepcopy(other[its_key])
        case 3 | 4 | 5 if new_value:
            parent[key] = new_value(key)
        case 3 | 4 | 5 if isinstance(parent[key], str | int | float):  # the right type passes a check of the shape
            parent[key] = random.choice(ODD_TEXTS if isinstance(parent[key], str) else ODD_NUMBERS)
        case _:
            parent[key] = copy.deepcopy(random.choice(ODD_VALUES))
    return root[0]
