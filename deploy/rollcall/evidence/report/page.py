"""Writes the report as one HTML file that needs nothing else."""

from __future__ import annotations

import base64
import hashlib
import math
from pathlib import Path

import jinja2

from rollcall.evidence.report.charts import draw_charts
from rollcall.evidence.report.content import MOST_ARMS, Content
from rollcall.evidence.report.table import cell, used_figures
from rollcall.wording import plural

_HERE = Path(__file__).parent


def as_html(content: Content) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": _base64, "plural": plural, "sort_key": _sort_key}
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    return environment.get_template("page.html").render(
        content=content,
        charts=draw_charts(content),
        figures=used_figures(content.jobs),
        cell=cell,
        most_arms=MOST_ARMS,
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _sort_key(value: float | None) -> str:
    return f"{value:.12g}" if value is not None and math.isfinite(value) else ""
