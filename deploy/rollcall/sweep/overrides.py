"""Reads `--set name=value`, validating each value against the schema that it would meet in a file."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from rollcall.config.entry import ENTRY_AXES, INFERENCEX_KINDS, TEXT_FIELDS
from rollcall.config.reader import read_document
from rollcall.config.schema import file_schema, row_schema
from rollcall.config.validation import validate
from rollcall.spec import UserError
from rollcall.spec.typos import did_you_mean
from rollcall.sweep.axes import Settings, merge

_CONCURRENCY = ("conc-list", "conc-start", "conc-end")


def read_overrides(
    assignments: Sequence[tuple[str, str]], kinds: Collection[str]
) -> tuple[dict[str, str], dict[str, Settings]]:
    """Returns new values for an entry's own fields, and new settings for each of the `kinds` of scenario."""
    fields: dict[str, str] = {}
    settings: dict[str, Settings] = {kind: {} for kind in kinds}
    for name, text in assignments if kinds else ():
        head = name.split(".")[0]
        takers = [kind for kind in sorted(kinds) if head in _names(kind)]
        if name in TEXT_FIELDS and not text.lstrip().startswith(("[", "{")):
            fields[name] = text  # where it is a setting too, it wins over the rows' below
        elif name in TEXT_FIELDS and len(takers) < len(kinds):
            of_kind = f" in `{min(set(kinds) - set(takers))}`" if name in ENTRY_AXES else ""
            fix = "Run the command once for each, or give each an entry of its own."
            raise UserError(f"--set {name}={text}: an entry has one `{name}`, which cannot be an axis{of_kind}. {fix}")
        elif not takers:
            known = [*TEXT_FIELDS, *(key for kind in kinds for key in _names(kind))]
            raise UserError(f"--set {name}={text}: no selected job has a setting `{head}`.{did_you_mean(head, known)}")
        for kind in takers:
            settings[kind] = merge(settings[kind], _setting(kind, name, text), row_schema(kind))
    return fields, settings


def _names(kind: str) -> list[str]:
    names = list(file_schema("master")["definitions"][f"{kind}-row"]["properties"])
    return ["conc", *(name for name in names if name not in _CONCURRENCY)] if kind in INFERENCEX_KINDS else names


def _setting(kind: str, name: str, text: str) -> Settings:
    # Lists and mappings are YAML; any other value is text that the schema gives its type.
    value = text if text.startswith(("[", "{")) else json.dumps(text, ensure_ascii=False)
    if is_conc_list := name == "conc" and kind in INFERENCEX_KINDS:
        row = f"{{conc-list: {value if text.startswith('[') else f'[{value}]'}}}"
    else:
        row = "".join(f"{{{json.dumps(key)}: " for key in name.split(".")) + value + "}" * (name.count(".") + 1)
    document = read_document("--set", f"{{e: {{scenarios: {{{kind}: [{{search-space: [{row}]}}]}}}}}}".encode())
    problems = document.problems
    if document.readable:  # only faults inside the row count, and not that the rest of it is missing
        problems += [problem for path, problem in validate(document, "master") if len(path) > 6]
        problems = [problem for problem in problems if " lacks the key " not in problem.message]
    if problems:
        raise UserError(f"--set {name}={text}: {problems[0].message} {problems[0].fix}")
    setting: Settings = document.value["e"]["scenarios"][kind][0]["search-space"][0]
    return {"conc": tuple(setting["conc-list"])} if is_conc_list else setting
