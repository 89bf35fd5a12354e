"""Finds a job's model on disk, downloading it where it is a Hub name."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from rollcall.fit.limits import unsupported_model
from rollcall.fit.serving_limits import unservable_model
from rollcall.spec import JobSpec, UserError
from rollcall.spec.families import family_of
from rollcall.spec.releases import UNKNOWN, Release
from rollcall_runner.models.hub import download_model, download_trained
from rollcall_runner.models.weight_files import check_weights

SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "*.py"]
_JSON_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def local_model(spec: JobSpec) -> Path | None:
    """Returns the folder that `model` names, or None where it is a Hub name."""
    folder = Path(spec.project_dir) / Path(spec.model).expanduser()
    if folder.is_dir():
        return folder
    if spec.model.startswith(("/", ".", "~")):
        raise UserError(f"model {spec.model}: there is no folder {folder}. Give a Hugging Face checkpoint's folder.")
    return None


def fetch_model(spec: JobSpec, vllm: Release = UNKNOWN) -> Path:
    # The config comes first, so that a model that cannot be run is refused before its weights are fetched.
    folder = (local := local_model(spec)) or download_model(spec, ["config.json"])
    if refusal := vllm.model_refusal(read_config(folder / "config.json").get("model_type")):
        raise UserError(f"model {spec.model}: {' '.join(refusal)}")
    if not local:
        _check_config(spec, folder)
        if not spec.is_training:  # vLLM chooses among the formats that a repository has
            folder = download_model(spec, [*SMALL_FILES, "*.safetensors"])
        else:
            folder = download_trained(spec, SMALL_FILES)
    check_model(spec, folder)
    return folder


def fetch_draft_model(spec: JobSpec) -> None:
    """Downloads the draft model, since vLLM cannot reach the Hub from the job's private network."""
    if (name := spec.setting("draft-model")) and not Path(name).is_dir():
        draft = dataclasses.replace(spec, model=name, model_revision=None)
        if not any(download_model(draft, [*SMALL_FILES, "*.safetensors"]).glob("*.safetensors")):
            download_model(draft, ["*.bin"])


def check_model(spec: JobSpec, folder: Path, with_weights: bool = True) -> None:
    _check_config(spec, folder)
    if spec.setting("model-revision") and local_model(spec):
        raise UserError(f"model {spec.model}: a folder has no revisions. Remove `model-revision`.")
    if with_weights:
        check_weights(folder, read_config(folder / "config.json"), is_trained=spec.is_training)
    if not any(folder.glob("tokenizer*")):
        raise UserError(f"model {spec.model}: {folder} has no tokenizer. Save the tokenizer into the same folder.")
    for name in _JSON_FILES:
        if (folder / name).exists():
            read_config(folder / name)


def read_config(path: Path) -> dict[str, Any]:
    """Reads a config file as strictly as transformers and vLLM do."""
    try:
        text = path.read_text(encoding="utf-8")
        if text.startswith("\ufeff"):
            raise UserError(f"{path}: it begins with a byte-order mark, which transformers refuses. Save it without.")
        return dict(json.loads(text))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path} ({error}). Give a Hugging Face checkpoint, with JSON as UTF-8.") from error


def engine_flags(folder: Path) -> tuple[str, ...]:
    """Gives the flags that vLLM needs in order to build what the trainer does."""
    return family_of(read_config(folder / "config.json")).engine_flags


def _check_config(spec: JobSpec, folder: Path) -> None:
    config = read_config(folder / "config.json")
    refusals = (
        unsupported_model(config, spec.rl)
        if spec.is_training
        else unservable_model(config, spec.scenario, spec.settings)
    )
    if problems := list(map(str, refusals)):
        raise UserError(f"model {spec.model}: {' Also, '.join(problems)}")
