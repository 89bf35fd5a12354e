"""Fetches models and data sets from the Hugging Face Hub, or from its cache."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, UserError
from rollcall_runner.models.weight_files import SINGLE_FILE, entry_file


@dataclass(frozen=True)
class HubData:
    path: str
    split: str
    subset: str | None
    revision: str | None


class NotAtHand(UserError):
    """Neither the Hub nor the cache has a model or data set here. Another machine may have it."""


_PREFETCH = "on nodes without internet, run `rollcall images import --with-inputs` first and share HF_HOME."


def download_model(spec: JobSpec, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, spec.model, revision=spec.model_revision, allow_patterns=patterns)
    try:
        return Path(_despite_a_stale_token(download))
    except (OSError, ValueError, httpx.HTTPError) as error:
        # Unless it is told not to, the library asks the Hub for a commit's files even where it has them all.
        with contextlib.suppress(OSError, ValueError):
            return Path(download(local_files_only=True))
        cause = str(error).strip().splitlines()[0]
        raise NotAtHand(
            f"model {spec.model}{_at(spec.model_revision)}: it is no folder, and the Hub did not give it ({cause}). "
            f"Check the name; set HF_TOKEN for a gated model; {_PREFETCH}"
        ) from error


def download_trained(spec: JobSpec, small_files: list[str]) -> Path:
    """Fetches only the weights that the trainer reads. Mistral's repositories hold a second copy in another format."""
    folder = download_model(spec, [*small_files, SINGLE_FILE])
    lacking = [glob.escape(name) for name in _weight_files(folder) if not (folder / name).exists()]
    return download_model(spec, lacking) if lacking else folder


def _weight_files(folder: Path) -> set[str]:
    """Names the files that transformers would load. What is missing or damaged is left to `check_weights`."""
    try:
        entry = entry_file(folder)
        if not entry.endswith(".json"):
            return {entry}
        return set(map(str, json.loads((folder / entry).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def hub_rows(source: HubData) -> Any:
    """Loads a Hub data set's split as a `datasets.Dataset`."""
    import datasets
    from datasets.exceptions import DataFilesNotFoundError, DatasetGenerationError

    # Without the Hub, `datasets` takes the newest rows in its cache, of any revision: so each has a cache of its own.
    cache = str(Path(datasets.config.HF_DATASETS_CACHE, "revisions", source.revision)) if source.revision else None
    load = functools.partial(datasets.load_dataset, name=source.subset, split=source.split, cache_dir=cache)
    try:
        return _despite_a_stale_token(functools.partial(load, source.path, revision=source.revision))
    except Exception as error:  # datasets has no common base for a wrong name, subset or split, or a failed download
        with contextlib.suppress(Exception):
            return load(_downloaded_files(source))
        is_wrong = isinstance(error, ValueError | DataFilesNotFoundError | DatasetGenerationError)
        kind = UserError if is_wrong and not str(error).startswith("Couldn't find cache") else NotAtHand
        raise kind(
            f"data set {source.path}{_at(source.revision)} could not be loaded ({' '.join(str(error).split())}). "
            f"Check `path`, `subset` and `split`; {_PREFETCH}"
        ) from error


def _despite_a_stale_token(fetch: Callable[..., Any]) -> Any:
    """Fetches once more without the token if the Hub refuses it, since an expired one closes even what is public."""
    try:
        return fetch()
    except Exception as error:
        cause: BaseException | None = error
        while cause and getattr(getattr(cause, "response", None), "status_code", None) != 401:
            cause = cause.__cause__ or cause.__context__
        if cause:
            return fetch(token=False)
        raise


def _downloaded_files(source: HubData) -> str:
    """Returns the folder that `hf download` fills."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(source.path, repo_type="dataset", revision=source.revision, local_files_only=True)
    if any(Path(folder).parents[1].glob("blobs/*.incomplete")):
        raise FileNotFoundError(f"{folder} may lack some of its files")
    return folder


def _at(revision: str | None) -> str:
    return f" at revision {revision[:12]}" if revision else ""
