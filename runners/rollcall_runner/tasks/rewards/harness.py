"""Runs inside the sandbox, with nothing of Rollcall's: it sets the limits, then runs the code and its tests."""

import json
import os
import resource
import sys
import types
from typing import Any


def run_tests(code: str, tests: str) -> None:
    """Imports the code, so that its `__main__` block does not run, and then runs the tests as `__main__`."""
    solution = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(code, "solution.py", "exec"), vars(solution))
    names: dict[str, Any] = vars(solution) | {"__name__": "__main__"}
    if "unittest" in tests:
        import unittest

        vars(unittest)["main"] = lambda *_, **__: None  # it would exit; its cases run below
    exec(compile(tests, "tests.py", "exec"), names)
    for name, value in list(names.items()):
        if value is not vars(solution).get(name):
            _run_if_test(name, value)


def _run_if_test(name: str, value: Any) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        if not unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful():
            raise AssertionError(name)
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            getattr(value(), method)()
    elif isinstance(value, types.FunctionType) and name.startswith("test") and not value.__code__.co_argcount:
        value()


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
        exec(compile(job["code"], "solution.py", "exec"), vars(program))
    else:
        run_tests(job["code"], job["tests"])
        os.write(report, mark)
        os._exit(0)


if __name__ == "__main__":
    main()
