"""Shortens the start of each process of a scripted project, which in the guest takes seconds."""

import _imp
import sys

# Importing pathlib or importlib would slow the start of every Python.
_Loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
_PACKAGE = f"{__file__.rpartition('/tests/')[0]}/deploy/rollcall"
_compile = _Loader.source_to_code


def _source_to_code(loader, source, path, **options):
    """Jobs run copies of the code, without bytecode. A file that equals the checkout's gets that one's bytecode."""
    original = _Loader(loader.name, f"{_PACKAGE}/{str(path).rpartition('/rollcall/')[2]}")
    try:
        is_copy = original.path != path and original.get_data(original.path) == source
    except OSError:
        is_copy = False
    if not is_copy:
        return _compile(loader, source, path, **options)
    code = original.get_code(loader.name)
    _imp._fix_co_filename(code, path)
    return code


class _NumpyOnSecondRequest:
    """submitit imports NumPy if it can, and does not use it. A job that needs it then imports it itself."""

    def find_spec(self, name, *_):
        if name == "numpy":
            sys.meta_path.remove(self)
            raise ImportError(name)


_Loader.source_to_code = _source_to_code
if "submitit.core._submit" in sys.orig_argv:
    sys.meta_path.insert(0, _NumpyOnSecondRequest())
