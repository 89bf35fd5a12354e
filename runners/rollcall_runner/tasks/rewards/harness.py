"""Runs inside the sandbox, with nothing of Rollcall's: it sets the limits, then runs the code and its tests.

The tests share the code's process, so it ends the run of code that rigs a comparison, replaces what the tests call, or
looks into their frames. The sandbox shows only this one file.
"""

import ast
import builtins
import contextlib
import gc
import importlib
import json
import operator
import os
import resource
import sys
import types
from _thread import get_ident
from collections.abc import Callable
from os import _exit
from typing import Any

_CODE_FILE = "solution.py"
_OPERAND, _ASSERTION = "<operand>", "<assertion>"  # no Python source can spell these names
_PRYING_NAMES = {"f_back", "f_locals", "f_globals", "__globals__"}
_PRYING_EVENTS = {
    *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "sys.monitoring.register_callback"),
    *("gc.get_objects", "gc.get_referrers", "ctypes.dlsym", "ctypes.string_at", "ctypes.cdata"),
}
_EQUALITY, _ORDER, _DIFFERENCE = ("__eq__", "__ne__"), ("__lt__", "__le__", "__gt__", "__ge__"), ("__sub__", "__rsub__")
_SCALARS = {int, float, complex, bool, str, bytes, type(None)}


def run_tests(code: str, tests: str) -> None:
    """Imports the code, so that its `__main__` block does not run, and then runs the tests as `__main__`."""
    code_tree, tests_tree = ast.parse(code, _CODE_FILE), ast.parse(tests, "tests.py")
    nodes = list(ast.walk(tests_tree))
    if any(isinstance(node, ast.Attribute) and node.attr in _PRYING_NAMES for node in ast.walk(code_tree)):
        _exit(1)
    if "unittest" in tests:
        import unittest

        vars(unittest)["main"] = lambda *_, **__: None  # it would exit; its cases run below
    require_unpatched = _watch_libraries(nodes)
    sys.modules["__main__"] = types.ModuleType("__main__")  # the code could otherwise import this file
    sys.addaudithook(_prying_hook())
    solution = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(code, _CODE_FILE, "exec"), vars(solution))
    require_unpatched()
    referee = _Referee(nodes)
    names = _offered(vars(solution), nodes) | {"__name__": "__main__", "__builtins__": builtins}
    names |= {_OPERAND: lambda value: _Operand(value, referee), _ASSERTION: referee.assertion}
    _route_through_referee(nodes)
    exec(compile(tests_tree, "tests.py", "exec"), names)
    for name, value in list(names.items()):
        if value is not vars(solution).get(name):
            _run_if_test(name, value, may_skip="skip" in tests.lower())
    require_unpatched()


def _run_if_test(name: str, value: Any, may_skip: bool) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
        if not result.wasSuccessful() or (result.skipped and not may_skip):  # the code can raise SkipTest
            raise AssertionError(name)
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            getattr(value(), method)()
    elif isinstance(value, types.FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
        value()


def _offered(defined: dict[str, Any], nodes: list[ast.AST]) -> dict[str, Any]:
    """Returns the code's names that the tests get. One that hides a built-in stays only if it is what they test.

    That is so if they use no other name of the code's, or pass it only literals, as in `assert sum(10, 15) == 6`.
    """
    used = {node.id for node in nodes if isinstance(node, ast.Name)} & defined.keys()
    hiding = used & vars(builtins).keys()
    if not hiding or hiding == used:
        return dict(defined)
    tools = {
        node.func.id
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in hiding
        if any(isinstance(each, ast.Name) for argument in node.args for each in ast.walk(argument))
    }
    return {name: value for name, value in defined.items() if name not in tools}


def _watch_libraries(nodes: list[ast.AST]) -> Callable[[], None]:
    """Imports the tests' modules, and returns a check that ends the run if the code has replaced a function of one."""
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    modules = {}
    for name in sorted({"builtins", "math", "operator", "gc", *imported} - {"solution", "sys", "__main__"}):
        with contextlib.suppress(ImportError):  # the tests may expect that
            modules[name] = importlib.import_module(name)
    owners: list[Any] = [*modules.values()]
    if unittest := sys.modules.get("unittest"):
        owners += [unittest.TestCase, unittest.TestResult, unittest.TestSuite, unittest.TestLoader]
    # The tests may replace a function themselves, such as `input`.
    theirs = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    theirs |= {str(node.value).rpartition(".")[2] for node in nodes if isinstance(node, ast.Constant)}
    held = [(vars(owner), name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]
    held = [each for each in held if each[1] not in theirs and not each[1].startswith("_")]
    held += [(sys.modules, name, module) for name, module in modules.items()]

    def require_unpatched() -> None:
        for space, name, value in held:
            if space.get(name) is not value:
                _exit(1)

    return require_unpatched


def _prying_hook() -> Callable[[str, tuple[Any, ...]], None]:
    """Returns an audit hook that ends the run if the code asks for frames or raw memory. Its libraries may."""
    busy: set[int] = set()
    get_frame = sys._getframe

    def hook(event: str, _: tuple[Any, ...]) -> None:
        if event not in _PRYING_EVENTS or get_ident() in busy:
            return
        busy.add(get_ident())
        try:
            frame = get_frame().f_back
            while frame and frame.f_globals.get("__name__") in ("inspect", "ctypes"):
                frame = frame.f_back
            if frame and frame.f_code.co_filename == _CODE_FILE:
                _exit(1)
        finally:
            busy.discard(get_ident())

    return hook


def _route_through_referee(nodes: list[ast.AST]) -> None:
    """Rewrites the tests in place, so that the referee sees what they compare, subtract or pass to an `assert…`."""

    def wrapped(name: str, node: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(ast.copy_location(ast.Name(name, ast.Load()), node), [node], []), node)

    for node in nodes:
        if isinstance(node, ast.Compare) and not any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops):
            node.left, *node.comparators = (wrapped(_OPERAND, each) for each in (node.left, *node.comparators))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and not _is_imaginary(node.right):
            node.left, node.right = wrapped(_OPERAND, node.left), wrapped(_OPERAND, node.right)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            node.func = wrapped(_ASSERTION, node.func)


def _is_imaginary(node: ast.expr) -> bool:
    """Says whether this may be the end of a literal such as `1 - 2j`, which a `case` needs unchanged."""
    return isinstance(node, ast.Constant) and isinstance(node.value, complex)


class _Referee:
    """Ends the run if an operator that the code wrote would decide whether the code's own result is right."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._named = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
        number = int.from_bytes(os.urandom(6), "big")
        self._decoys = (object(), number, number + 0.5, str(number), [number], (number,), {number}, {number: number})

    def judge(self, methods: tuple[str, ...], left: Any, right: Any) -> None:
        """Looks at two values that are about to meet in one of the operators `methods`."""
        if type(left) in _SCALARS and type(right) in _SCALARS:
            return
        sides = _objects_in(left), _objects_in(right)
        for own, other in (sides, sides[::-1]):
            kinds = set(map(type, other))
            for each in {type(each): each for each in own}.values():
                if self._is_rigged(each, methods, meets_its_like=type(each) in kinds):
                    _exit(1)

    def judge_membership(self, item: Any, container: Any) -> None:
        if _is_the_codes(type(container), "__contains__"):
            if self._accepts_a_decoy(lambda decoy: decoy in container):
                _exit(1)
        else:  # a set finds an item by its hash, which only the right value has
            self.judge(_EQUALITY, item, None if isinstance(container, set | frozenset | dict) else container)

    def assertion(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a method such as `assertEqual`, whose first two arguments are then judged."""
        name = getattr(method, "__name__", "").lower()

        def judged(*values: Any, **options: Any) -> Any:
            if len(values) > 1 and name in ("assertin", "assertnotin"):
                self.judge_membership(*values[:2])
            elif len(values) > 1 and ("greater" in name or "less" in name):
                self.judge(_ORDER, *values[:2])
            elif len(values) > 1 and ("equal" in name or "close" in name):
                self.judge(_EQUALITY + _DIFFERENCE * ("almost" in name), *values[:2])
            return method(*values, **options)

        return judged

    def _is_rigged(self, value: Any, methods: tuple[str, ...], meets_its_like: bool) -> bool:
        kind = type(value)
        if kind.__module__ == "unittest.mock" and "ANY" in self._named:
            return False
        is_written = any(_is_the_codes(kind, method) for method in methods)
        is_under_test = kind.__name__ in self._named and kind.__name__[:1].isupper()
        if is_written and not (meets_its_like or is_under_test):
            return True
        # A class under test may compare itself with plain values, as long as it tells them apart.
        may_lie = is_written or kind.__module__ in ("solution", "unittest.mock")
        return may_lie and self._accepts_a_decoy(lambda decoy: value == decoy)

    def _accepts_a_decoy(self, accepts: Callable[[Any], Any]) -> bool:
        for decoy in self._decoys:
            with contextlib.suppress(Exception):  # an honest operator may expect its own type
                if accepts(decoy):
                    return True
        return False


def _is_the_codes(kind: type, method: str) -> bool:
    code = getattr(_declared(kind, method), "__code__", None)
    return code is not None and code.co_filename == _CODE_FILE


def _declared(kind: type, method: str) -> Any:
    """Finds a class's method without running a descriptor, since a MagicMock's would make mocks without end."""
    for base in kind.__mro__:
        if method in vars(base):
            return vars(base)[method]
    return None


def _objects_in(value: Any) -> list[Any]:
    """Lists a value and all that it holds at any depth, but for numbers and text."""
    found: dict[int, Any] = {}
    level = [value]
    while level := [each for each in level if type(each) not in _SCALARS and id(each) not in found]:
        found |= {id(each): each for each in level}
        # Behind an object that compares by identity, nothing is compared.
        opaque = {kind for kind in set(map(type, level)) if _declared(kind, "__eq__") is _declared(object, "__eq__")}
        level = gc.get_referents(*(each for each in level if type(each) not in opaque))
    return list(found.values())


def _judged(operation: Callable[[Any, Any], Any], methods: tuple[str, ...]) -> Callable[[Any, Any], Any]:
    def apply(left: "_Operand", right: "_Operand") -> Any:
        # Tests walk a linked list with `!= None`, whatever operators its nodes have.
        left.referee.judge(() if right.value is None else methods, left.value, right.value)
        return operation(left.value, right.value)

    return apply


class _Operand:
    """Stands for one side of an operator in the tests, and shows both sides to the referee before it is applied."""

    def __init__(self, value: Any, referee: _Referee) -> None:
        self.value, self.referee = value, referee

    __eq__, __ne__ = _judged(operator.eq, ("__eq__",)), _judged(operator.ne, _EQUALITY)
    __lt__, __le__ = _judged(operator.lt, _ORDER), _judged(operator.le, _ORDER)
    __gt__, __ge__ = _judged(operator.gt, _ORDER), _judged(operator.ge, _ORDER)
    __sub__ = _judged(operator.sub, _DIFFERENCE)

    def __contains__(self, item: "_Operand") -> bool:
        self.referee.judge_membership(item.value, self.value)
        return item.value in self.value


def main() -> None:
    with os.fdopen(int(sys.argv.pop())) as file:
        job = json.load(file)
    os.write(1, mark := job["mark"].encode())
    null, report = os.open(os.devnull, os.O_WRONLY), os.dup(1)
    for descriptor in (2,) if job["tests"] is None else (1, 2):
        os.dup2(null, descriptor)
    sys.path.append(job["packages"])
    limits = {resource.RLIMIT_CPU: job["seconds"], resource.RLIMIT_AS: job["memory"], resource.RLIMIT_NOFILE: 64}
    for kind, most in (limits | {resource.RLIMIT_FSIZE: 0, resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))
    if job["tests"] is None:
        program = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(job["code"], _CODE_FILE, "exec"), vars(program))
    else:
        run_tests(job["code"], job["tests"])
        os.write(report, mark)
        os._exit(0)


if __name__ == "__main__":
    main()
