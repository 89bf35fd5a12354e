"""Finds the teacher of a distillation on disk, and checks that it reads the model's tokens as the model does."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from rollcall.fit.teacher import unsupported_teacher
from rollcall.spec import JobSpec, UserError
from rollcall_runner.models.files import SMALL_FILES, local_model, read_config
from rollcall_runner.models.hub import download_model, download_trained
from rollcall_runner.models.weight_files import check_weights


def fetch_teacher(spec: JobSpec, student: Path, with_weights: bool = True) -> Path:
    """Returns the checked teacher's folder. One on the Hub is judged before its weights are fetched."""
    assert spec.rl.teacher
    revision = spec.provenance.get("contents", {}).get("teacher")
    own = dataclasses.replace(spec, model=spec.rl.teacher, model_revision=revision)
    folder = (local := local_model(own)) or download_model(own, SMALL_FILES)
    config = read_config(folder / "config.json")
    if problems := list(map(str, unsupported_teacher(config, read_config(student / "config.json"), spec.rl))):
        raise UserError(f"teacher {own.model}: {' Also, '.join(problems)}")
    if with_weights or local or (folder / "tokenizer.json").exists():  # a login node's cache may hold only the config
        _check_tokens(own.model, folder, student)
    if with_weights and not local:
        folder = download_trained(own, SMALL_FILES)
    if with_weights or local:
        check_weights(folder, config, is_trained=True)
    return folder


def _check_tokens(name: str, teacher: Path, student: Path) -> None:
    """Refuses a teacher that lacks one of the student's tokens, or gives it another id.

    The teacher may have further tokens, as an instruction-tuned model has beside its base.
    """
    ours, theirs = _token_ids(student), _token_ids(teacher)
    if others := sorted((number, token) for token, number in ours.items() if theirs.get(token) != number):
        number, token = others[0]
        raise UserError(
            f"teacher {name}: {len(others):,} of the model's tokens are not the teacher's, the first being {token!r} "
            f"with the id {number}. Choose a teacher with the model's tokenizer."
        )


def _token_ids(folder: Path) -> dict[str, int]:
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    try:
        if (file := folder / "tokenizer.json").exists():
            return dict(Tokenizer.from_file(str(file)).get_vocab())
        return dict(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab())
    except Exception as error:  # the tokenizers library raises the bare class
        raise UserError(f"{folder}: the tokenizer does not load ({error}). Save or download it again.") from error
