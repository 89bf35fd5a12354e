"""Settings and rows of `sft` jobs."""

import json

from rollcall.config.schema import declared_settings, fixed_settings
from rollcall.sweep.axes import with_defaults


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sft_settings(**changes):
    given = {"data": {"path": "rows.jsonl"}, "gpus": 0} | {name.replace("_", "-"): x for name, x in changes.items()}
    settings = with_defaults(given, declared_settings("sft")) | fixed_settings("sft")
    return settings | {"global-batch-size": settings["prompts-per-step"]}
