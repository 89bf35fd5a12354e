"""Overwrites the values of secret variables in whatever a job or a command writes.

Standard library only, because this file is imported inside the image too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

NAMED_VARIABLE = "ROLLCALL_ENV"  # tells a job the names of its runner's `env`, with spaces between them
TOKEN_FORMS = re.compile(
    r"(?<![A-Za-z0-9_-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|nvapi-[\w-]{30,}|sk-(?=[\w-]*[A-Z])[\w-]{30,}|wandb_v1_\w{30,}|dckr_pat_[\w-]{20,}|xox[abprs]-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|-----BEGIN [A-Z ]*PRIVATE KEY-----)"
)
_SHORTEST = 8  # a shorter value, such as EMPTY, is a word that any text may hold
# These are compiled when they are first used, since `check` imports this file only for TOKEN_FORMS.
_SECRET_NAME = (
    r"(?i)(?:^|_)(?:(?:API|AUTH|ACCESS)?TOKEN|SECRETS?|[A-Z]*PASSW(?:OR)?D|PASS(?:PHRASE)?|PAT|CREDENTIALS?"
    r"|(?:API|ACCESS|SECRET|PRIVATE)_?KEYS?|(?<=_)KEY)(?:_|\d*$)"
)
_SETTING_NAME = (
    r"(?i)(?:NCCL|GLOO|CUDA|(?:PY)?TORCH|TRITON|OMP|MKL|UCX|FI|LC|PYTHON)_?\w*|LANG|TZ|\w*(?:EOS|BOS|PAD|STOP)_TOKEN"
    r"|(?:\w*_)?(?:DIR|PATH|HOME|FILE|CACHE|HOST|PORT|REGION|USER|(?:USER)?NAME|MODEL|PROJECT|ENTITY|GROUP|TAGS|MODE"
    r"|LEVEL|DEBUG|BACKEND|METHOD|VERSION|TIMEOUT|NO_PROXY)"
)
_URL = r"[a-z][a-z0-9+.-]*://(?:(?P<user>[^\s/:@]*)(?::(?P<password>[^\s/]*))?@)?[^\s/?]*(?P<rest>\S*)"
_OPAQUE = r"(?=[\w%+~-]*\d)[\w%+~-]{20,}"
_LONGEST_LINE = 2**20
_OVERLAP = 2**16  # this much of a longer line is held back, since a secret may begin in it
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t"}


class Masker:
    """Overwrites secrets with as many asterisks as they have bytes. `named` are the variables of a runner's `env`."""

    def __init__(self, variables: Mapping[str, str], named: Iterable[str] = ()) -> None:
        names = {*named, *variables.get(NAMED_VARIABLE, "").split()}
        found = {secret for name, value in variables.items() for secret in _secrets(name, value, name in names)}
        secrets = sorted((secret for secret in found if len(secret) >= _SHORTEST), key=lambda s: (-len(s), s))
        # Every spelling keeps the letters and digits, and looking for those is many times faster than the pattern.
        self._patterns = [(max(re.split("[^A-Za-z0-9]", each), key=len), _spellings(each)) for each in secrets]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def text(self, text: str) -> str:
        for hint, pattern in self._patterns:
            if hint in text:
                text = pattern.sub(lambda found: "*" * len(found[0].encode(errors="replace")), text)
        return text

    def data(self, data: bytes) -> bytes:
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def copy(self, source: int, target: int) -> None:
        """Copies from one file descriptor to another until the source ends. It masks and writes whole lines."""
        held = b""
        while block := os.read(source, _OVERLAP):
            held += block
            end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            if len(held) - end > _LONGEST_LINE:
                held, end = self.data(held), len(held) - _OVERLAP
            _write(target, self.data(held[:end]))
            held = held[end:]
        _write(target, self.data(held))

    def json(self, value: Any) -> Any:
        """Returns a copy with every text masked, keys too. Masking the dumped text instead could spoil a number."""
        if isinstance(value, str):
            return self.text(value)
        if self and isinstance(value, dict):
            return {self.json(key): self.json(item) for key, item in value.items()}
        if self and isinstance(value, list | tuple):
            return [item if isinstance(item, int | float) else self.json(item) for item in value]
        return value


@functools.cache
def own_masker() -> Masker:
    """Masks a job's variables as they were in this process at the first call."""
    return Masker(os.environ)


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk must neither block the writing program nor break its pipe
        while data:
            data = data[os.write(descriptor, data) :]


def _secrets(name: str, value: str, is_named: bool) -> Iterator[str]:
    value = value.strip()
    is_suspect = (is_named or re.search(_SECRET_NAME, name)) and not re.fullmatch(_SETTING_NAME, name)
    yield from TOKEN_FORMS.findall(value)
    if url := re.match(_URL, value):
        parts = [url["password"] or ""]
        if is_suspect:  # a webhook has its key in the path, and a database's address in the user's name
            parts += re.findall(_OPAQUE, f"{url['user'] or ''} {url['rest']}")
            query = re.findall(r"[?&]([\w-]+)=([^&#]*)", url["rest"])
            parts += [item for key, item in query if re.search(_SECRET_NAME, f"_{key}".replace("-", "_"))]
        yield from map(unquote, parts)
    elif is_suspect and not _is_path(value):
        yield value
        # Logs are masked a line at a time, and a program may quote one key of several, or one without its "Bearer".
        yield from (part for part in re.split(r"""[\s,;:"']+""", value) if len(part) >= 2 * _SHORTEST)


def _is_path(value: str) -> bool:
    """Says whether a value starts with a folder that exists. A slash is not enough, since Base64 may begin with one."""
    return value.startswith("/") and os.path.isdir(Path(*Path(value).parts[:2]))  # noqa: PTH112 (this one never raises)


def _spellings(secret: str) -> re.Pattern[str]:
    """Matches each character as it is, or as JSON, Python or a URL escapes it: libraries differ in that."""

    def spelled(character: str) -> str:
        if character.isascii() and character.isalnum():
            return character
        in_url = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogateescape"))
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        in_json = "".join(rf"\\{{1,2}}u{unit}" for unit in units)
        other = r"\+" if character == " " else rf"\\{{1,3}}{re.escape(_ESCAPES.get(character, character))}"
        return f"(?:(?i:{in_url}|{in_json})|{other}|{re.escape(character)})"

    return re.compile("".join(map(spelled, secret)))
