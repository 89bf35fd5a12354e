"""Looks in a model's files for the faults that earlier releases had with them, without a model library."""

from __future__ import annotations

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from rollcall.registry.resolved import HubRepo
from rollcall.spec import JobSpec, RunFolder

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPARED_BYTES = 2**20  # a head that was trained apart differs from the embedding throughout
_MARK = "ROLLCALL{}MESSAGE"


def model_of(spec: JobSpec, folder: RunFolder) -> ModelTraces:
    """Reads the traces of a job's model. If that is gone, the job's export still has the tokenizer and the template."""
    cached = HubRepo("model", spec.model).cache_folder / "snapshots" / str(spec.model_revision)
    places = (cached, Path(spec.project_dir, spec.model))
    return _traces(next((place for place in places if _json(place / "config.json")), folder.export))


class ModelTraces:
    """Files that are gone or damaged show no fault."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.render = functools.cache(self._render)

    @property
    def has_stale_index(self) -> bool:
        return bool(set(self._shards.values()) - {_SINGLE}) and (self._folder / _SINGLE).exists()

    @functools.cached_property
    def has_own_tied_head(self) -> bool:
        if not _json(self._folder / "config.json").get("tie_word_embeddings"):
            return False
        head, embedding = map(self._beginning, ("lm_head.weight", "model.embed_tokens.weight"))
        return bool(head and embedding) and head != embedding

    @functools.cached_property
    def template(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return (self._folder / "chat_template.jinja").read_text(encoding="utf-8")
        found = _json(self._folder / "tokenizer_config.json").get("chat_template")
        if isinstance(found, list):
            found = next((each["template"] for each in found if each["name"] == "default"), None)
        return str(found or "")

    @property
    def special_tokens(self) -> dict[int, str]:
        return self._tokenizer[0]

    @property
    def ends_plain_prompts(self) -> bool:
        return not self.template and self._tokenizer[1]

    @property
    def drops_system_message(self) -> bool:
        rendered = self.render(("system", "user"))
        return _MARK.format(1) in rendered and _MARK.format(0) not in rendered

    @property
    def end_of_turn(self) -> str:
        """Returns the first line of what the template puts after a reply."""
        between = self.render(("user", "assistant", "user")).partition(_MARK.format(1))[2]
        return between.partition(_MARK.format(2))[0].strip().partition("\n")[0]

    @functools.cached_property
    def _shards(self) -> dict[str, str]:
        return dict(_json(self._folder / _INDEX).get("weight_map", {}))

    @functools.cached_property
    def _tokenizer(self) -> tuple[dict[int, str], bool]:
        """Returns the tokenizer's special tokens, and whether it appends one to a text."""
        whole = _json(self._folder / "tokenizer.json")
        special = {token["id"]: token["content"] for token in whole.get("added_tokens", ()) if token["special"]}
        last = whole.get("post_processor") or {}
        return special, any("SpecialToken" in step.get("single", [{}])[-1] for step in last.get("processors", [last]))

    def _beginning(self, tensor: str) -> bytes:
        path = self._folder / self._shards.get(tensor, _SINGLE)
        with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            start, end = json.loads(file.read(length))[tensor]["data_offsets"]
            file.seek(8 + length + start)
            return file.read(min(end - start, _COMPARED_BYTES))
        return b""

    def _render(self, roles: tuple[str, ...]) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        messages = [{"role": role, "content": _MARK.format(number)} for number, role in enumerate(roles)]
        named = _json(self._folder / "tokenizer_config.json")
        tokens = {name: named.get(name) or "" for name in ("bos_token", "eos_token")}
        tokens = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            return jinja.from_string(self.template).render(messages=messages, add_generation_prompt=True, **tokens)
        return ""


_traces = functools.lru_cache(maxsize=32)(ModelTraces)


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
