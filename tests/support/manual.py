"""The manual's pages, and the code that is in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

REPO = Path(__file__).parents[2]
PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks(*languages, pages=PAGES):
    """With no `languages`, all."""
    found = [
        Block(page.name, text.count("\n", 0, match.start()) + 1, match[1], textwrap.dedent(match[2]))
        for page, text in ((page, page.read_text()) for page in pages)
        for match in FENCED.finditer(text)
    ]
    return [block for block in found if block.language in languages or not languages]


def prose(page):
    return FENCED.sub("", page.read_text())
