"""Works out whether a command of a shell script can be reached when some variables have known values."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fnmatch import fnmatchcase

from tree_sitter import Node

from rollcall.checks.shell import Command, ancestors, node_text

Values = Callable[[str], str | None]  # a variable's value, if it is known

_ORDER = {"-gt": ">", "-ge": ">=", "-lt": "<", "-le": "<=", "-eq": "==", "-ne": "!=", "=": "=="}
_COMPARE = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_EXPANSION = re.compile(r"\$\{?([A-Za-z_]\w*)(:?[-=?][^}]*)?\}?")
_DEEPEST_TEST = 200  # each `&&` of a chain is a level


def reachable(command: Command, values: Values) -> bool:
    """Says whether a command may run, which it may unless a condition on the way to it is known to fail."""
    return not any(_truth(test, values) == (not wanted) for test, wanted in conditions(command)) and not any(
        _other_case(parent, values) for node in command.nodes for parent, _ in ancestors(node)
    )


def conditions(command: Command) -> Iterator[tuple[Node, bool]]:
    """Yields each test on the way to the command, and the outcome that leads there."""
    for node in command.nodes:
        for parent, child in ancestors(node):
            if parent.type == "list" and child != parent.children[0]:
                yield parent.children[0], parent.children[1].type == "&&"
            elif parent.type in ("if_statement", "elif_clause") and (test := _test_of(parent)):
                if child.type in ("elif_clause", "else_clause"):
                    earlier = [
                        n for n in parent.children if n.type == "elif_clause" and n.start_byte < child.start_byte
                    ]
                    yield from ((other, False) for other in (test, *map(_test_of, earlier)) if other)
                elif child.start_byte > test.start_byte:
                    yield test, True
            yield from (guard for end, guard in _guards(parent) if end <= child.start_byte)


@functools.lru_cache(maxsize=64)
def _guards(block: Node) -> list[tuple[int, tuple[Node, bool]]]:
    """Lists a block's statements such as `if test; then exit 1; fi` and `test || return`, each with where it ends."""
    found = []
    for each in block.named_children:
        if each.type == "list" and re.search(r"\b(exit|return)\b", node_text(each.children[-1])):
            found.append((each.end_byte, (each.children[0], each.children[1].type == "||")))
        elif each.type == "if_statement" and (test := _test_of(each)) and any(map(_leaves, each.children)):
            found.append((each.end_byte, (test, False)))
    return found


def _leaves(node: Node) -> bool:
    return node.type == "command" and node_text(node.child_by_field_name("name")) in ("exit", "return")


def _test_of(clause: Node) -> Node | None:
    then = next((child for child in clause.children if child.type == "then"), None)
    return then.prev_named_sibling if then else None


def _other_case(node: Node, values: Values) -> bool:
    """Says whether this is an item of a `case` that is known to take another."""
    if node.type != "case_item" or not node.parent:
        return False
    value = _value(node_text(node.parent.child_by_field_name("value")), values)
    if value is None:
        return False
    for item in node.parent.named_children:
        patterns = item.children_by_field_name("value") if item.type == "case_item" else []
        if any(fnmatchcase(value, node_text(pattern).strip("\"'")) for pattern in patterns):
            return item != node
    return True


def _truth(node: Node, values: Values, depth: int = 0) -> bool | None:
    """Evaluates a shell test, or returns None if it depends on something unknown."""
    if depth > _DEEPEST_TEST:
        return None
    parts = [child for child in node.children if child.type not in ("[", "]", "[[", "]]", "((", "))", "(", ")")]
    words = [node_text(part) for part in parts]
    if words[:1] == ["test"]:
        parts, words = parts[1:], words[1:]
    if len(parts) == 1:
        return _truth(parts[0], values, depth + 1)
    if len(parts) == 2 and words[0] == "!":
        inner = _truth(parts[1], values, depth + 1)
        return None if inner is None else not inner
    if len(parts) != 3:
        return None
    if words[1] in ("&&", "-a", "||", "-o"):
        deciding = words[1] in ("||", "-o")
        sides = {_truth(parts[0], values, depth + 1), _truth(parts[2], values, depth + 1)}
        return deciding if deciding in sides else None if None in sides else not deciding
    compare = _COMPARE.get(_ORDER.get(words[1], words[1]))
    left, right = (values(words[i]) if parts[i].type == "variable_name" else _value(words[i], values) for i in (0, 2))
    if compare is None or left is None or right is None:
        return None
    are_numbers = left.isdecimal() and right.isdecimal()
    return bool(compare(Decimal(left), Decimal(right)) if are_numbers else compare(left, right))


def _value(word: str, values: Values) -> str | None:
    text = word.strip("\"'")
    if expansion := _EXPANSION.fullmatch(text):
        return values(expansion[1])
    return None if "$" in text or "`" in text else text
