"""Finds each input's hash, revision or digest. Each is looked at once, however many jobs use it."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.fit.data_files import shards_of
from rollcall.registry.reference import IMAGE_FILES, ImageRef, InvalidImageError, parse_image
from rollcall.registry.resolved import Resolved
from rollcall.spec import UserError
from rollcall.spec.fingerprints import file_hash, hash_of_json, unread_bytes
from rollcall.spec.uncopied import uncopied_input
from rollcall.sweep import code
from rollcall.sweep.sources import hub_dataset, hub_model, local_path

QUICK_BYTES = 2**30  # the most that a command which only looks will read of a model
_LARGEST_COPY = 2**28  # of a file that a reward reads


class Input(NamedTuple):
    content: str | None = None  # None while it is unknown
    on_hub: bool = False
    copied: tuple[str, ...] = ()  # the project's files that a bundle holds
    uncopied: tuple[dict[str, Any], ...] = ()
    # The files of the user's code, with their hashes.
    files: dict[str, str] = {}  # noqa: RUF012 (it is never changed)


class Inputs:
    """Hashes the inputs that jobs name. With `quick`, a large model that has not been read before stays unknown."""

    def __init__(self, root: Path, resolved: Resolved, quick: bool) -> None:
        self._root, self._resolved, self._quick = root, resolved, quick
        self.image = functools.cache(self._image)
        self.model = functools.cache(self._model)
        self.data = functools.cache(self._data)
        self.file = functools.cache(self._file)
        self.user_code = functools.cache(self._user_code)
        self.read_files = functools.cache(self._read_files)

    def scorer(self, names: tuple[str, ...], arguments: dict[str, Any]) -> str:
        """Hashes rewards with their files, and with those of `reward-args` that they may take."""
        taken: dict[str, Any] = {}
        if arguments:
            from rollcall.fit.user_rewards import arguments_for, signatures_of

            with contextlib.suppress(UserError):  # the preflight reports it
                for name, signature in signatures_of(names, self._root).items():
                    taken |= arguments_for(name, signature, arguments)
        return hash_of_json([names, self.user_code(names).files, *filter(None, [taken])])[:12]

    def _image(self, text: str) -> tuple[ImageRef | Path | None, Input]:
        if text.endswith(IMAGE_FILES):
            file = local_path(self._root, text).resolve()
            if not file.is_file() or (self._quick and unread_bytes(file) > QUICK_BYTES):
                return file, Input()
            item = uncopied_input(file)
            return file, Input(f"sha256:{item['sha256']}", uncopied=(item,))
        try:
            image = parse_image(text)
        except InvalidImageError:  # the image-public rule reports it
            return None, Input()
        return image, Input(self._resolved.digest(image))

    def _model(self, model: str) -> Input:
        if repo := hub_model(self._root, model):
            return Input(self._resolved.revision(repo), on_hub=True)
        folder = local_path(self._root, model)
        if not folder.is_dir() or (self._quick and unread_bytes(folder) > QUICK_BYTES):
            return Input()
        item = uncopied_input(folder)
        return Input(item["sha256"], uncopied=(item,))

    def _data(self, path: str) -> Input:
        if repo := hub_dataset(self._root, path):
            return Input(self._resolved.revision(repo), on_hub=True)
        if not (shards := shards_of(local_path(self._root, path))):
            return self.file(path)
        inside = [shards.folder / name for name in shards.names] if _is_inside(path) else []
        return Input(shards.fingerprint(), copied=tuple(file.relative_to(self._root).as_posix() for file in inside))

    def _file(self, path: str) -> Input:
        file = local_path(self._root, path)
        if not file.is_file():
            return Input()
        return Input(file_hash(file), copied=(Path(path).as_posix(),) if _is_inside(path) else ())

    def _user_code(self, names: tuple[str, ...]) -> Input:
        """Hashes the user's modules and the files that they name. The result's `content` covers the modules alone."""
        modules = {place: file for name in names for place, file in code.reward_files(self._root, name).items()}
        named: set[str] = set()
        if modules:
            from rollcall.sweep.named_files import named_files

            named = named_files(self._root, modules)
        return self.read_files(frozenset({*modules, *named}))._replace(content=code.hash_files(modules))

    def _read_files(self, names: frozenset[str]) -> Input:
        paths = {name: local_path(self._root, name) for name in sorted(names)}
        copied = tuple(name for name, path in paths.items() if _is_inside(name) and path.stat().st_size < _LARGEST_COPY)
        uncopied = tuple(uncopied_input(path) for name, path in paths.items() if name not in copied)
        return Input(copied=copied, uncopied=uncopied, files={name: file_hash(path) for name, path in paths.items()})


def _is_inside(path: str) -> bool:
    return not os.path.isabs(path) and not path.startswith("~") and ".." not in Path(path).parts  # noqa: PTH117
