"""Self-contained HTML pages: no script, nothing fetched, and every value escaped."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("dejavox", "pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    """Render a template from this folder as HTML."""
    return _templates.get_template(template).render(**values)


def new_figure(width: float = 9, height: float = 3.4) -> Figure:
    """Create a figure, sized in inches. It is made without pyplot, so it needs no display."""
    return Figure(figsize=(width, height), layout="constrained")


def image(figure: Figure) -> str:
    """Encode a figure as a PNG data: URL, for the `src` of an `img`."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
