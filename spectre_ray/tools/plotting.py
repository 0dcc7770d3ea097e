"""The look that all plots share, and their conversion to SVG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.figure import Figure

from spectre_ray.terminal import printable

LABEL_CHARS = 32
TITLE_CHARS = 72
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"

_STYLE = {
    "text.parse_math": False,  # a name with dollar signs is still a name
    "svg.fonttype": "none",
    "svg.hashsalt": "spectre",  # the same result gives the same file
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.markersize": 4.5,
}


@contextmanager
def styled() -> Iterator[None]:
    """Make a figure and call `svg` inside this."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The viewer's fonts draw the text, so what matplotlib's own font lacks is no loss.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def svg(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


def label(name: str, most: int = LABEL_CHARS) -> str:
    """A legend leaves out what starts with an underscore, so that gets a space before it."""
    text = " " * name.startswith("_") + printable(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"
