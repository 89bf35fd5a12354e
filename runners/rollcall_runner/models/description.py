"""Copies all of a Hugging Face model but its weights."""

from __future__ import annotations

import shutil
from pathlib import Path

from rollcall.spec import write_json
from rollcall_runner.models.files import read_config

DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "*.model", "*.tiktoken", "*.py", "chat_template.*", "additional_chat_templates/*"),
    "*processor_config.json",
)


def copy_description(source: Path, folder: Path, dtype: str) -> None:
    """Copies the source's config and tokenizer files, since transformers 4 misreads what transformers 5 writes."""
    found = (path for each in DESCRIPTION_FILES for path in source.glob(each) if path.is_file())
    for name in {path.relative_to(source) for path in found}:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    config = read_config(source / "config.json")
    keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["torch_dtype"]
    config.pop("transformers_weights", None)
    write_json(folder / "config.json", config | dict.fromkeys(keys, dtype))
