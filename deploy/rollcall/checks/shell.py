"""Reads a shell script as the commands in it, wherever they sit: in arrays, in variables or in `bash -c` strings."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from rollcall.config.problem import Place

_BASH = Language(tree_sitter_bash.language())
_PARTS = ("command", "variable_assignment", "heredoc_body", "comment")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
# These only show or look for their arguments.
_TEXT_TOOLS = ("echo", "printf", "grep", "pkill", "pgrep", "sed", "awk", "log", ":")
_MAX_NESTING = 4


@dataclass(frozen=True)
class Word:
    raw: str
    start: int  # in bytes

    @property
    def text(self) -> str:
        return self.raw.replace('"', "").replace("'", "").strip()

    @property
    def variables(self) -> list[str]:
        return _VARIABLE.findall(self.raw)


@dataclass(frozen=True, eq=False)
class Command:
    words: list[Word]
    nodes: tuple[Node, ...]  # its own, then those of the strings that it sits in
    variable: str | None = None  # where the words are being stored, not run

    def find(self, *patterns: str) -> Word | None:
        """Finds the first word of a run of words that match `patterns`."""
        for index in range(len(self.words) - len(patterns) + 1):
            if all(
                re.fullmatch(pattern, word.text) for pattern, word in zip(patterns, self.words[index:], strict=False)
            ):
                return self.words[index]
        return None


class Script:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.source = text.encode()
        self.commands: list[Command] = []
        self.comments: list[str] = []
        self._parse(self.source, 0, (), None)

    def place(self, word: Word) -> Place:
        line = bisect.bisect(self._line_starts, word.start)
        column = len(self.source[self._line_starts[line - 1] : word.start].decode(errors="ignore")) + 1
        return Place(self.path, line, column, None if "\n" in word.raw else column + len(word.raw))

    def stored_in(self, variable: str | None) -> list[Command]:
        return self._by_variable.get(variable, []) if variable else []

    def with_variables(self, command: Command) -> list[Command]:
        """Returns the command, and all that the script may have put in the variables that it uses or is kept in."""
        found, waiting, seen = [command], [command.variable, *_variables([command])], set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                stored = [other for other in self.stored_in(name) if other is not command]
                found += stored
                waiting += _variables(stored)
        return found

    @functools.cached_property
    def _by_variable(self) -> dict[str | None, list[Command]]:
        found: dict[str | None, list[Command]] = {}
        for command in self.commands:
            found.setdefault(command.variable, []).append(command)
        return found

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer(b"\n", self.source))]

    def _parse(self, source: bytes, offset: int, outer: tuple[Node, ...], variable: str | None) -> None:
        for node in _parts(Parser(_BASH).parse(source).root_node):
            nodes = (node, *outer)
            if node.type == "comment":
                self.comments.append(node_text(node))
            elif node.type == "command":
                self._command(nodes, offset, variable)
            elif node.type == "variable_assignment":
                self._assignment(nodes, offset)
            elif _feeds_a_shell(node):
                self._nested(node.text or b"", offset + node.start_byte, nodes, None)

    def _command(self, nodes: tuple[Node, ...], offset: int, variable: str | None) -> None:
        parts = [part for part in nodes[0].named_children if part.type not in ("variable_assignment", "file_redirect")]
        words = _words(parts, offset)
        if not words or (words[0].text in _TEXT_TOOLS and not _in_substitution(nodes[0])):
            return
        self.commands.append(Command(words, nodes, variable))
        self._shell_strings(parts, words, nodes, offset, variable)

    def _assignment(self, nodes: tuple[Node, ...], offset: int) -> None:
        name, value = nodes[0].child_by_field_name("name"), nodes[0].child_by_field_name("value")
        variable = node_text(name).partition("[")[0]
        if value and value.type in ("string", "raw_string") and re.search(r"\S\s+\S", node_text(value)):
            self._string(value, offset, nodes, variable)
            return
        parts = [] if value is None else value.named_children if value.type == "array" else [value]
        parts = [part for part in parts if part.type != "comment"]
        self.commands.append(Command(words := _words(parts, offset), nodes, variable))
        self._shell_strings(parts, words, nodes, offset, variable)

    def _shell_strings(
        self, parts: list[Node], words: list[Word], nodes: tuple[Node, ...], offset: int, variable: str | None
    ) -> None:
        for index, part in enumerate(parts):
            before = words[index - 1].text if index else ""
            is_code = re.fullmatch(r"-[a-z]*c|--wrap", before) and not words[0].text.startswith("python")
            if (is_code or words[0].text in ("eval", "ssh")) and part.type in ("string", "raw_string", "concatenation"):
                self._string(part, offset, nodes, variable)

    def _string(self, node: Node, offset: int, nodes: tuple[Node, ...], variable: str | None) -> None:
        code = (node.text or b"")[1:-1]
        if not node_text(node).startswith("'"):
            # Undo one level of quoting. Spaces take the backslashes' places, so that every word stays where it is.
            code = re.sub(rb'(?<![^\s=])\\"', b' "', code).replace(b'\\"', b'" ').replace(b"\\$", b" $")
        self._nested(code, offset + node.start_byte + 1, nodes, variable)

    def _nested(self, code: bytes, offset: int, nodes: tuple[Node, ...], variable: str | None) -> None:
        if len(nodes) <= _MAX_NESTING:
            self._parse(code, offset, nodes, variable)


def node_text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def ancestors(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yields each node that holds this one, innermost first, with its child on the way down."""
    while parent := node.parent:
        yield parent, node
        node = parent


def _parts(root: Node) -> Iterator[Node]:
    """Walks the nodes in the text's order. Compiling a tree-sitter query would take longer than the walk."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.type in _PARTS:
            yield node
        waiting += reversed(node.named_children)


def _words(parts: Iterable[Node], offset: int) -> list[Word]:
    return [Word(node_text(part), offset + part.start_byte) for part in parts]


def _variables(commands: Iterable[Command]) -> list[str]:
    return [name for command in commands for word in command.words for name in word.variables]


def _in_substitution(node: Node) -> bool:
    """Detects a form such as `$(test && echo --flag)`, where what is printed becomes an argument."""
    is_echo = node_text(node.child_by_field_name("name")) == "echo"
    return is_echo and any(parent.type == "command_substitution" for parent, _ in ancestors(node))


def _feeds_a_shell(heredoc: Node) -> bool:
    statement = next((parent for parent, _ in ancestors(heredoc) if parent.type == "redirected_statement"), None)
    words = node_text(statement).partition("\n")[0].split()
    return any(_SHELL.fullmatch(word) or word == "sbatch" for word in words)
