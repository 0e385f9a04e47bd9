"""Rendering of the report as one self-contained HTML file. The template engine escapes every value."""

import base64
import hashlib
import io
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

CLASS_TITLES = {"bonafide": "bona fide", "spoof": "spoof"}
_NO_VALUE = "\N{EN DASH}"


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def format_percent(fraction: float | None, decimals: int = 1) -> str:
    if fraction is None or math.isnan(fraction):
        return _NO_VALUE
    return f"{100 * fraction:.{decimals}f}\N{NO-BREAK SPACE}%"


def format_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    """Format an interval of fractions in percentage points. `sign` is the format specification's sign option."""
    if interval is None or math.isnan(interval[0]):
        return _NO_VALUE
    return " to ".join(f"{100 * bound:{sign}.1f}" for bound in interval)


def convert_to_webp(png_path: Path) -> bytes:
    """Return the image as WebP, which makes a heatmap a fifth of the size."""
    buffer = io.BytesIO()
    Image.open(png_path).save(buffer, "webp", quality=70, method=2)
    return buffer.getvalue()


def render_page(**variables: Any) -> str:
    loader = PackageLoader("curator.report", ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(base64=_encode_base64, percent=format_percent, interval=format_interval)
    environment.filters["count"] = "{:,}".format
    package = resources.files("curator.report")
    style, script = (package.joinpath(name).read_text("utf-8") for name in ("report.css", "report.js"))
    # The content security policy allows only this script, even if a name contains markup.
    script_hash = _encode_base64(hashlib.sha256(script.encode()).digest())
    template = environment.get_template("report.html")
    return template.render(style=style, script=script, script_hash=script_hash, no_value=_NO_VALUE, **variables)
