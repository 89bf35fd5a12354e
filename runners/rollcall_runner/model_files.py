"""Finds a job's model on disk, downloading it where it is a Hub name."""

from __future__ import annotations

import json
from pathlib import Path

from rollcall.spec import JobSpec, UserError
from rollcall.spec.limits import unsupported_model
from rollcall.spec.serving_limits import unservable_model
from rollcall_runner.hub import download_model

_DOWNLOADED = ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt", "*.py"]


def local_model(spec: JobSpec) -> Path | None:
    """The folder that `model` names, or None where it is a Hub name."""
    folder = Path(spec.project_dir) / Path(spec.model).expanduser()
    if folder.is_dir():
        return folder
    if spec.model.startswith(("/", ".", "~")):
        raise UserError(f"model {spec.model}: there is no folder {folder}. Give a Hugging Face checkpoint's folder.")
    return None


def fetch_model(spec: JobSpec) -> Path:
    folder = local_model(spec)
    if folder is None:
        # The config first, so that a model that cannot be trained is refused before its weights are fetched.
        _check_config(spec, download_model(spec, ["config.json"]))
        folder = download_model(spec, _DOWNLOADED)
    check_model(spec, folder)
    return folder


def check_model(spec: JobSpec, folder: Path) -> None:
    _check_config(spec, folder)
    if "model-revision" in spec.settings and local_model(spec):
        raise UserError(f"model {spec.model}: a folder has no revisions. Remove `model-revision`.")
    if not any(folder.glob("*.safetensors")):
        raise UserError(f"model {spec.model}: {folder} has no .safetensors file. Save it with save_pretrained().")
    if not any(folder.glob("tokenizer*")):
        raise UserError(f"model {spec.model}: {folder} has no tokenizer. Save the tokenizer into the same folder.")


def _check_config(spec: JobSpec, folder: Path) -> None:
    path = folder / "config.json"
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model {spec.model}: cannot read {path} ({error}). Give a Hugging Face checkpoint.") from error
    judge = unsupported_model if spec.scenario == "rl" else unservable_model
    if problems := list(map(str, judge(config, spec.settings))):
        raise UserError(f"model {spec.model}: {' Also, '.join(problems)}")
