"""Chooses which of the host's variables a container gets, and finds the files that they name."""

from __future__ import annotations

import configparser
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from rollcall.config.runner import Runner
from rollcall.spec import UserError

_PASSED = re.compile(
    r"(HF|NCCL|RCCL|HSA|VLLM|TORCH|PYTORCH|GLOO|PIP)_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HUGGING_FACE_HUB_TOKEN"
    r"|OMP_NUM_THREADS|ROLLCALL_BWRAP|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|(?i:(https?|no|all)_proxy)"
)
# These describe the host's compilers and Pythons. pyxis would let them in, where they break Triton's and pip's work.
_OF_THE_HOST = re.compile(
    r"CC|CXX|CPP|(C|CXX|CPP|LD)FLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|CUDA_(HOME|PATH)|XDG_CACHE_HOME"
    r"|PYTHON(HOME|PATH|USERBASE)"
    r"|PIP_(REQUIRE_V(IRTUAL)?ENV|USER|(BUILD_)?CONSTRAINT|REQUIREMENT|PREFIX|TARGET|ROOT|PYTHON|CONFIG_FILE|LOG)"
)
_NAMING_FILES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "HF_TOKEN_PATH")
_PIP_FILES = ("PIP_CERT", "PIP_CLIENT_CERT")
_PIP_INDEX_OPTIONS = (
    *("index-url", "extra-index-url", "no-index", "find-links", "trusted-host"),
    *("proxy", "cert", "client-cert", "timeout", "retries"),
)


def host_environment(runner: Runner) -> dict[str, str]:
    """Returns the variables that a launcher starts a container with."""
    return {name: value for name, value in os.environ.items() if name in runner.env or not _OF_THE_HOST.fullmatch(name)}


def passed_variables(runner: Runner) -> list[str]:
    names = [name for name in sorted(host_environment(runner)) if name in runner.env or _PASSED.fullmatch(name)]
    for name in names:
        if "\n" in os.environ[name] and name not in runner.variables:
            raise UserError(f"The variable {name} spans lines, which a container cannot be given. Unset or encode it.")
    return names


def named_files(variables: dict[str, str]) -> dict[str, Path]:
    """Returns the certificates and the token file that variables name, at the paths where they really lie."""
    paths = {name: variables.get(name) for name in (*_NAMING_FILES, *_PIP_FILES)}
    found = {name: Path(os.path.expandvars(path)).expanduser().resolve() for name, path in paths.items() if path}
    return {name: path for name, path in found.items() if path.exists()}


def pip_settings() -> dict[str, str]:
    """Returns, as variables, how the host's pip.conf files reach a package index. The image's pip cannot see them."""
    shared = [Path(folder, "pip") for folder in os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)]
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pip")
    files = [folder / "pip.conf" for folder in (*shared, Path("/etc"), Path.home() / ".pip", own, Path(sys.prefix))]
    if named := os.environ.get("PIP_CONFIG_FILE"):
        files = [] if named == os.devnull else [*files, Path(named)]
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        with suppress(configparser.Error, UnicodeError):  # the host's pip would have said so
            parser.read(file)
    options = [item for name in ("global", "install") if parser.has_section(name) for item in parser.items(name)]
    return {
        f"PIP_{name.upper().replace('-', '_')}": " ".join(value.split())
        for name, value in options
        if name.replace("_", "-") in _PIP_INDEX_OPTIONS
    }
