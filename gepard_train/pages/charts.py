"""Small charts, as SVG that a page can embed and a notebook can show."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from gepard_train.pages.render import data_url

_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "text.parse_math": False,
}


@dataclass
class Chart:
    title: str
    svg: str = ""

    @property
    def url(self) -> str:
        return data_url("image/svg+xml", self.svg.encode())

    def _repr_svg_(self) -> str:
        return self.svg


@contextmanager
def _drawing(chart: Chart, x_label: str) -> Iterator[Any]:
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.6, 2.8))
        axes = figure.add_axes((0.14, 0.16, 0.83, 0.73), title=chart.title, xlabel=x_label)
        yield axes
        figure.savefig(buffer := io.StringIO(), format="svg", metadata={"Date": None})
    chart.svg = buffer.getvalue()


def lines(
    title: str,
    x_label: str,
    curves: Mapping[str, Sequence[tuple[float, float]]],
    marks: Mapping[str, float | None] | None = None,
) -> Chart:
    """`marks` are levels to read the curves against."""
    with _drawing(chart := Chart(title), x_label) as axes:
        for name, points in curves.items():
            axes.plot(*zip(*points, strict=True), label=name, linewidth=1.1, marker="." if len(points) < 30 else "")
        for name, level in (marks or {}).items():
            if level is not None:
                axes.margins(y=0.12)  # Room for its name.
                axes.axhline(level, color="grey", linestyle="--", linewidth=0.8)
                axes.text(0.01, level, name, color="grey", va="bottom", transform=axes.get_yaxis_transform())
        if len(curves) > 1:
            axes.legend(frameon=False, fontsize=7)
    return chart


def bars(title: str, x_label: str, heights: Sequence[float]) -> Chart:
    with _drawing(chart := Chart(title), x_label) as axes:
        axes.bar(range(len(heights)), heights)
    return chart


def histogram(title: str, x_label: str, values: np.ndarray) -> Chart:
    with _drawing(chart := Chart(title), x_label) as axes:
        axes.stairs(*np.histogram(values, bins=30), fill=True)
        axes.set_ylabel("clips")
    return chart


def heat_map(title: str, x_label: str, y_label: str, values: np.ndarray) -> Chart:
    with _drawing(chart := Chart(title), x_label) as axes:
        axes.imshow(values, aspect="auto", origin="lower", cmap="Blues", vmin=0, interpolation="none")
        axes.set_ylabel(y_label)
    return chart
