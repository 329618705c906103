"""Render Jinja templates, with all values HTML-escaped."""

import base64
import io
import re
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from psd_torch.datasets.clips import escape_path
from psd_torch.plots.canvas import render_figure
from psd_torch.runtime.atomic import write_atomically
from psd_torch.settings.parse import flatten_settings

HEADING = re.compile("<h2>(.*?)</h2>")


def _encode_data_uri(figure: Figure, raster: bool = False) -> str:
    """Return a figure as a data URI. A `raster` figure is far smaller as WebP than as SVG."""
    image_format, media_type = ("webp", "image/webp") if raster else ("svg", "image/svg+xml")
    return (
        f"data:{media_type};base64,{base64.b64encode(render_figure(figure, image_format)).decode()}"
    )


def _encode_image_uri(image: np.ndarray) -> str:
    """Return an RGB image (height, width, 3) of uint8 as a data URI."""
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _insert_table_of_contents(page: str) -> str:
    """Insert a table of contents before the first heading."""
    links: list[str] = []

    def add_anchor(heading: re.Match[str]) -> str:
        anchor = f"section-{len(links) + 1}"
        links.append(f'<li><a href="#{anchor}">{heading[1]}</a></li>')
        return f'<h2 id="{anchor}">{heading[1]}</h2>'

    before, first, rest = HEADING.sub(add_anchor, page).partition("<h2 ")
    return f'{before}<nav aria-label="Contents"><ol>{"".join(links)}</ol></nav>\n{first}{rest}'


def write_page(path: Path, template: str | None = None, **values: object) -> None:
    """Render `template` to `path`. `template` defaults to the file name of `path`."""
    environment = Environment(
        loader=PackageLoader("psd_torch.inspection", "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_uri": _encode_data_uri,
        "image_uri": _encode_image_uri,
        "flatten": flatten_settings,
    }
    page = environment.get_template(template or path.name).render(values)
    write_atomically(path, escape_path(_insert_table_of_contents(page)))
