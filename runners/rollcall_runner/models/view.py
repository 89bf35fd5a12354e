"""Builds a folder of links in which the trainer, vLLM and the export all find the model that transformers would load.

vLLM follows an index even beside a newer single file, and ties a head wherever config.json says so.
"""

from __future__ import annotations

import fcntl
import logging
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rollcall.fit.model_overrides import with_overrides
from rollcall.spec import write_json
from rollcall.spec.families import text_config
from rollcall_runner.models.files import read_config
from rollcall_runner.models.weight_files import (
    EMBEDDING,
    HEAD,
    INDEX,
    SINGLE_FILE,
    StoredTensor,
    has_standard_names,
    stored_tensors,
)

log = logging.getLogger(__name__)


def model_view(
    source: Path,
    private: Path,
    template: str | None = None,
    turn_ends: Collection[int] = (),
    overrides: Mapping[str, Any] | None = None,
    is_served: bool = False,
) -> Path:
    """Returns a corrected view of the model, or the source if it needs none. The ranks of a node share one view.

    `template` and `turn_ends` are those that the job adds, so that its export is prompted and stops as it was trained.
    `overrides` is its `model-config`. A model that only `is_served` may keep Mistral's own format, which vLLM prefers.
    """
    view = private / "model"
    with (private / "model.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if view.exists():
            return view
        config = read_config(source / "config.json")
        if not (has_standard_names(source) or "transformers_weights" in config):
            return source
        tensors = stored_tensors(source)
        changed = changed_files(source, config, tensors, template, turn_ends)
        if overrides:
            changed["config.json"] = with_overrides(changed.get("config.json", config), overrides)
        lacks_embedding = HEAD in tensors and EMBEDDING not in tensors and config.get("tie_word_embeddings")
        has_rivals = "transformers_weights" in config or (
            (source / SINGLE_FILE).exists() and ((source / INDEX).exists() or len([*source.glob("*.safetensors")]) > 1)
        )
        has_rivals |= not is_served and any(source.glob("consolidated*.safetensors"))
        if not (changed or lacks_embedding or has_rivals):
            return source
        view.mkdir()
        try:
            _link(source, view, changed | {"config.json": changed.get("config.json", config)})
            _link_weights(view, tensors, bool(lacks_embedding))
        except BaseException:
            shutil.rmtree(view)
            raise
    return view


def changed_files(
    source: Path, config: dict[str, Any], tensors: dict[str, StoredTensor], template: str | None, ends: Collection[int]
) -> dict[str, Any]:
    def optional(name: str) -> dict[str, Any]:
        return read_config(source / name) if (source / name).exists() else {}

    changed: dict[str, Any] = {}
    own = EMBEDDING if EMBEDDING in tensors else "model.language_model.embed_tokens.weight"  # a multimodal model's
    if config.get("tie_word_embeddings") and {own, HEAD} <= tensors.keys():
        embedding, head = (_read(tensors, name) for name in (own, HEAD))
        if not head.to(embedding.dtype).equal(embedding):
            log.info("The head differs from the embedding, so the two are not tied, as in transformers.")
            changed["config.json"] = config | {"tie_word_embeddings": False}
    if template is not None:
        changed["chat_template.jinja"] = template
        if "chat_template" in (told := optional("tokenizer_config.json")):
            changed["tokenizer_config.json"] = told | {"chat_template": template}
    if ends:
        generation = optional("generation_config.json")
        known = generation.get("eos_token_id", text_config(config).get("eos_token_id"))
        known = known if isinstance(known, list) else [known] * (known is not None)
        changed["generation_config.json"] = generation | {"eos_token_id": [*known, *ends]}
    return changed


def _link(source: Path, view: Path, changed: dict[str, Any]) -> None:
    changed["config.json"].pop("transformers_weights", None)
    for name, content in changed.items():
        if isinstance(content, str):
            (view / name).write_text(content, encoding="utf-8")
        else:
            write_json(view / name, content)
    for path in source.iterdir():
        if path.name not in changed and ".safetensors" not in path.suffixes:
            (view / path.name).symlink_to(path.resolve())


def _link_weights(view: Path, tensors: dict[str, StoredTensor], add_embedding: bool) -> None:
    files = sorted({tensor.file for tensor in tensors.values()})
    links = {file: f"model-{number:05}.safetensors" for number, file in enumerate(files, 1)}
    for file, link in links.items():
        (view / link).symlink_to(file.resolve())
    weight_map = {name: links[tensor.file] for name, tensor in tensors.items()}
    if add_embedding:
        from safetensors.torch import save_file

        weight_map[EMBEDDING] = "model-00000.safetensors"
        save_file({EMBEDDING: _read(tensors, HEAD)}, view / weight_map[EMBEDDING], {"format": "pt"})
    write_json(view / INDEX, {"metadata": {}, "weight_map": weight_map})


def _read(tensors: dict[str, StoredTensor], name: str) -> Any:
    from safetensors import safe_open

    with safe_open(tensors[name].file, "pt") as file:
        return file.get_tensor(name)
