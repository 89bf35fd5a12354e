"""Builds a job's `Chat` from the model's tokenizer and the chat template's settings."""

from __future__ import annotations

import functools
import inspect
import re
from pathlib import Path
from typing import Any

from rollcall.spec import UserError
from rollcall.spec.families import text_config
from rollcall.spec.settings import RlSettings
from rollcall.spec.typos import did_you_mean
from rollcall_runner.models.files import read_config
from rollcall_runner.models.weight_files import refuse_pointer
from rollcall_runner.tasks.chat.calls import CallReader, Schemas
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.chat.template import ChatTemplate, TemplateRefuses
from rollcall_runner.tasks.chat.tool_schemas import schemas_from_source
from rollcall_runner.tasks.data.rows import read_text

_SWITCHES = ("true", "false", "yes", "no", "on", "off")


def load_chat(
    model: Path, settings: RlSettings | None = None, project: Path = Path(), tools: Schemas | None = None
) -> Chat:
    """Loads a model's tokenizer and chat template.

    Without `tools`, those of the settings are read from their source.
    """
    tokenizer, config = load_tokenizer(model), text_config(read_config(model / "config.json"))
    source = own_template(settings, project) if settings else None
    if not (settings and settings.chat_template) and tokenizer.chat_template:
        source = _checked(
            _default_template(tokenizer, model, bool(settings and settings.tools)), f"{model}'s chat template"
        )
    variables = (settings.chat_template_kwargs if settings else None) or {}
    for name, value in variables.items():
        _check_variable(name, value, source or "", tokenizer)
    if settings and settings.tools and not tools:
        tools = schemas_from_source(settings.tools, project)
    template = None if source is None else ChatTemplate(tokenizer, source, variables, tools)
    stop, reader = settings.stop if settings else (), _call_reader(template, model) if tools else None
    chat = Chat(tokenizer, template, config.get("vocab_size", len(tokenizer)), _eos_ids(model, tokenizer), stop, reader)
    if chat.added_stop_ids and (fault := chat.fault_of(chat.added_stop_ids)):
        raise UserError(f"{model}: the chat template ends a turn with a token that the model cannot write: {fault}")
    return chat


def own_template(settings: RlSettings, project: Path) -> str | None:
    if (name := settings.chat_template or "none") == "none":
        return None
    path = project / Path(name).expanduser()
    try:
        return _checked(read_text(path), str(path))
    except OSError as error:
        cause = f"{path}: cannot be read ({error.strerror})."
        raise UserError(f"{cause} `chat-template` names a Jinja file from the project's root, or is `none`.") from error


@functools.cache
def load_tokenizer(model: Path) -> Any:
    """Loads the tokenizer that tokenizer.json describes. The class that a config names may build a different one."""
    from transformers import PreTrainedTokenizerFast

    if (model / "tokenizer.json").exists():
        refuse_pointer(model / "tokenizer.json")
        return _loaded(PreTrainedTokenizerFast, model)
    return auto_tokenizer(model)


def auto_tokenizer(model: Path) -> Any:
    from transformers import AutoTokenizer

    return _loaded(AutoTokenizer, model)


def _loaded(kind: Any, model: Path) -> Any:
    try:
        return kind.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the bare class
        raise UserError(f"{model}: the tokenizer does not load ({error}). Save or download it again.") from error


def _call_reader(template: ChatTemplate | None, model: Path) -> CallReader:
    if not template:
        raise UserError(f"{model}: `tools` need a chat template that describes them. Name one with `chat-template`.")
    try:
        return template.call_reader()
    except TemplateRefuses as error:
        raise UserError(f"{model} cannot use `tools`: {error}") from error


def _default_template(tokenizer: Any, model: Path, has_tools: bool) -> str:
    try:
        return tokenizer.get_chat_template(tools=[] if has_tools else None)  # some keep another for tools
    except ValueError as error:
        cause = f"{model}: of its chat templates ({', '.join(tokenizer.chat_template)}), none is the default."
        raise UserError(f"{cause} Put one in a file, and name that with `chat-template`.") from error


def _checked(source: str, place: str) -> str:
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)  # it compiles the template first
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{place}:{error.lineno}: this is no Jinja template ({error.message}). Correct it.") from error
    return source


def _check_variable(name: str, value: Any, source: str, tokenizer: Any) -> None:
    """Refuses a variable that the template ignores, since a misspelt `enable_thinking` would leave thinking on."""
    if name in ("messages", *inspect.signature(tokenizer.apply_chat_template).parameters):
        raise UserError(f"`{name}` is not a variable that `chat-template-kwargs` can set. Remove it.")
    words = set(re.findall(r"\w+", source))
    if name not in words:
        cause = f"the chat template never reads `{name}`." if source else f"no chat template is there to read `{name}`."
        raise UserError(f"{cause}{did_you_mean(name, words)} Correct or remove it in `chat-template-kwargs`.")
    if isinstance(value, str) and value.lower() in _SWITCHES and not re.search(rf"['\"]{value}['\"]", source):
        raise UserError(
            f"`{name}: {value}` is text, which a template takes for true. Write `true` or `false`, unquoted."
        )


def _eos_ids(model: Path, tokenizer: Any) -> set[int]:
    """Returns the end-of-sequence ids, which are all that rollouts take from generation_config.json."""
    found = [tokenizer.eos_token_id]
    for path in (model / "config.json", model / "generation_config.json"):
        ids = text_config(read_config(path)).get("eos_token_id") if path.exists() else None
        found += ids if isinstance(ids, list) else [ids]
    return {token for token in found if token is not None}
