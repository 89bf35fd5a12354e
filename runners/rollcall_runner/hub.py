"""Fetches models and data sets from the Hugging Face Hub, or from its cache."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcall.spec import JobSpec, UserError


@dataclass(frozen=True)
class HubData:
    path: str
    split: str
    subset: str | None
    revision: str | None


def download_model(spec: JobSpec, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(spec.model, revision=spec.model_revision, allow_patterns=patterns))
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"model {spec.model}: it is no folder, and the Hub did not give it ({cause}). Check the name; set HF_TOKEN "
            "for a gated model; on nodes without internet, run `hf download` first and share HF_HOME."
        ) from error


def hub_rows(source: HubData) -> Iterable[dict[str, Any]]:
    import datasets

    try:
        return datasets.load_dataset(source.path, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # datasets has no common base for a wrong name, subset or split, or a failed download
        raise UserError(
            f"data set {source.path} could not be loaded ({' '.join(str(error).split())}). Check `path`, `subset` "
            "and `split`; on nodes without internet, load it once on the login node and share HF_HOME."
        ) from error
