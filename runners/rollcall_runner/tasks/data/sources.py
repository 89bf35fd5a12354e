"""Reads a job's settings as data sources, and finds the files of each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rollcall.fit.data_files import (
    COMPRESSIONS,
    TABLE_SUFFIXES,
    fix_for_variable,
    meant_file,
    names_a_file,
    shards_of,
    table_suffix,
)
from rollcall.spec import UserError
from rollcall.spec.algorithms import is_supervised
from rollcall.spec.eval_sets import eval_sets
from rollcall.spec.settings import RlData, RlDataMix, RlEvalData, RlSettings

DEFAULT_SPLITS = ("train", "test")
_INHERITED = ("prompt-key", "answer-key", "system-prompt")
_SPELLINGS = {"training": "train", "testing": "test", "val": "validation", "valid": "validation"}
_SPLITS = (*DEFAULT_SPLITS, "validation", "dev", "eval")
_SHARD = re.compile(r"(?P<name>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})")
_KINDS = f"Give one of {', '.join(TABLE_SUFFIXES)}; text may be packed as {', '.join(COMPRESSIONS)}."


@dataclass(frozen=True)
class DataSource:
    path: str
    split: str
    prompt_key: str
    answer_key: str
    subset: str | None = None
    revision: str | None = None
    system_prompt: str | None = None
    name: str = ""  # in a mix or among `eval.sets`
    weight: float = 1.0
    reward: str | None = None  # None for the job's
    has_replies: bool = False  # its answers are replies to learn

    @classmethod
    def of(cls, source: Mapping[str, Any], has_replies: bool = False) -> DataSource:
        """Builds a source from its settings, and from the `revision` that `submit` adds outside the schema."""
        data, item = RlData(source), RlDataMix(source)
        reading = (data.split, data.prompt_key, data.answer_key, data.subset, source.get("revision"))
        return cls(item.path, *reading, data.system_prompt, item.name or "", item.weight, item.reward, has_replies)


class Files(NamedTuple):
    root: Path  # the file, or the folder that holds them all
    paths: list[Path]
    are_of_split: bool = False  # their names say that they hold the split that was asked for


def training_sources(settings: Mapping[str, Any]) -> list[DataSource]:
    data, has_replies = RlData(settings["data"]), is_supervised(settings)
    if not data.mix:
        return [DataSource.of(data.mapping, has_replies)] if data.path else []  # a job that only evaluates needs none
    sources = [DataSource.of({**data.mapping, **item.mapping}, has_replies) for item in data.mix]
    names = [source.name or _name_of(source) for source in sources]
    while shared := [n for n, name in enumerate(names) if names.count(name) > 1 and not sources[n].name]:
        for number in shared:
            names[number] += f"-{number + 1}"
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]


def held_out_sources(settings: Mapping[str, Any]) -> list[DataSource]:
    """Lists the held-out data sources.

    Each has the columns and the system prompt of `data`, unless it names its own.
    """
    common = {key: value for key, value in settings["data"].items() if key in _INHERITED} | {"split": RlEvalData.split}
    return [
        DataSource.of({**common, **each.data.mapping, "name": name, "reward": each.reward}, is_supervised(settings))
        for name, each in eval_sets(RlSettings(settings)).items()
        if each.data
    ]


def data_sources(settings: Mapping[str, Any]) -> list[DataSource]:
    return [*training_sources(settings), *held_out_sources(settings)] if "data" in settings else []


def local_files(source: DataSource, project: Path) -> Files | None:
    """Finds a data source's files, or returns None if its path is a Hub name."""
    path = project / Path(source.path).expanduser()
    try:
        shards = shards_of(path)
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror}).") from error
    if shards:
        if not shards.names:
            raise UserError(f"data path {path} {'matches' if shards.pattern else 'holds'} no data file. {_KINDS}")
        names, are_of_split = _of_split(_of_subset(shards.names, source.subset), source.split, path)
        if not shards.pattern:  # a glob says which files are meant
            _check_whole(names, path)
        return Files(shards.folder, [shards.folder / name for name in names], are_of_split)
    if table_suffix(path) and path.is_file():
        return Files(path, [path])
    if not path.exists() and (fix := fix_for_variable(source.path)):
        raise UserError(f"data path {source.path} does not exist. {fix}")
    near = None if path.exists() else meant_file(path)
    if near or table_suffix(path) or source.path.endswith("/"):
        raise UserError(f"data file {path} does not exist.{f' Did you mean `{near}`?' if near else ''}")
    if path.exists() or names_a_file(source.path):
        raise UserError(f"data path {path} is not a file that Rollcall reads. {_KINDS}")
    return None


def _name_of(source: DataSource) -> str:
    """Names a source by the last part of its path that says something. A snapshot keeps that part."""
    stems = (re.split(r"[.*?\[]", part)[0] for part in reversed(Path(source.path).parts))
    return next(filter(None, (re.sub(r"[^A-Za-z0-9_]+", "-", stem).strip("-_") for stem in stems)), "data")


def _of_subset(names: list[str], subset: str | None) -> list[str]:
    return [name for name in names if subset in Path(name).parts[:-1]] or names


def _of_split(names: list[str], split: str, path: Path) -> tuple[list[str], bool]:
    """Picks files by their names, as the Hub lays a data set out. Those of one split are taken for either default."""
    wanted = _SPELLINGS.get(split.lower(), split.lower())
    # Beside a split's own folder or series of shards, there may be others of any name.
    if own := [name for name in names if split in map(_series, name.split("/"))]:
        return own, True
    splits = {name: _split_in(name, wanted) for name in names}
    known = sorted(set(splits.values()) - {""})
    if known and (unnamed := next((name for name in names if not splits[name]), None)):
        cause = f"the name of {unnamed} says no split, while other files are of `{known[0]}`."
        raise UserError(f"{path}: {cause} Rename or move it, or name the files to read with a glob.")
    if wanted in known:
        return [name for name in names if splits[name] == wanted], True
    if len(known) > 1 or (known and wanted not in DEFAULT_SPLITS):
        found = ", ".join(f"`{each}`" for each in known)
        raise UserError(f"{path}: no file is of the split `{split}`, only of {found}. Set `split` to one of them.")
    return names, False


def _series(part: str) -> str:
    return shard["name"] if (shard := _SHARD.match(part)) else part


def _split_in(name: str, wanted: str) -> str:
    for part in reversed(name.lower().split("/")):
        words = [_SPELLINGS.get(word, word) for word in re.split(r"[^a-z]+", part)]
        found = next((word for word in words if word in _SPLITS), "")
        if part.partition(".")[0] == wanted:
            return wanted
        if _SHARD.match(part) and found and part.startswith(f"{found}_"):  # such as `train_sft`
            return _series(part)
        if found:
            return found
    return ""


def _check_whole(names: list[str], folder: Path) -> None:
    """Refuses a folder that lacks a shard, or that has the same rows twice as far as names can tell."""
    plain = Counter(re.sub(r"(\.[a-z][a-z0-9]*)+$", "", Path(name).name.lower()) for name in names)
    if twice := next((stem for stem, count in plain.items() if count > 1), None):
        first, second, *_ = (name for name in names if Path(name).name.lower().startswith(f"{twice}."))
        fix = "Set `subset` to one subfolder, or name the files to read with a glob, such as `**/*.parquet`."
        raise UserError(f"{folder}: {first} and {second} may be two subsets, or two copies. {fix}")
    shards = filter(None, (_SHARD.match(Path(name).name) for name in names))
    for (name, count), present in Counter((shard["name"], int(shard["count"])) for shard in shards).items():
        if present != count:
            fix = "Fetch or remove the others, or name the files to read with a glob."
            raise UserError(f"{folder}: it has {present} of the {count} shards {name}-*-of-{count:05}. {fix}")
