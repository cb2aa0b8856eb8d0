"""A comparison's charts, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lightning_rl.studies.comparison import Section
from lightning_rl.studies.tables import printable

# Okabe and Ito's colours, which the colour-blind can tell apart, less their faint yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444")
DASHES = ("solid", "dashed", "dotted", "dashdot")
STYLE: Any = {
    "text.parse_math": False,  # A label's dollar signs are not TeX.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "svg.hashsalt": "lightning_rl",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ec",
}

#: A colour and a dash pattern for each group.
Pens = Mapping[str, tuple[str, str]]


def pens_for(labels: Sequence[str]) -> Pens:
    return {
        label: (COLORS[index % len(COLORS)], DASHES[index // len(COLORS) % len(DASHES)])
        for index, label in enumerate(labels)
    }


@contextmanager
def _chart(svg: io.BytesIO, height: float) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata={"Date": None})


def _short(label: str) -> str:
    return textwrap.fill(printable(label), 40, max_lines=2, placeholder="…")


def scores_chart(section: Section, pens: Pens) -> bytes:
    """Each group's interval as a bar, its interquartile mean as a line and its runs as dots."""
    svg = io.BytesIO()
    with _chart(svg, 0.7 + 0.38 * len(section.rows)) as axes:
        axes.use_sticky_edges = False
        for place, row in enumerate(section.rows):
            color = pens[row.label][0]
            if row.iqm.has_interval:
                axes.barh(place, row.iqm.high - row.iqm.low, 0.6, row.iqm.low, color=color, alpha=0.3)
            axes.plot(row.scores, [place] * len(row.scores), "o", color=color, markersize=4, alpha=0.8)
            axes.vlines(row.iqm.value, place - 0.3, place + 0.3, color="#1f2328", linewidth=2)
        axes.set_yticks(range(len(section.rows)), [_short(row.label) for row in section.rows])
        axes.set_ylim(len(section.rows) - 0.5, -0.5)
        axes.set_xlabel(printable(f"final {section.measure}"))
        axes.grid(axis="x")
    return svg.getvalue()


def curves_chart(section: Section, pens: Pens) -> bytes | None:
    curves = {row.label: row.curve for row in section.rows if row.curve is not None}
    if not curves:
        return None
    svg = io.BytesIO()
    with _chart(svg, 3.8) as axes:
        lines = []
        for label, curve in curves.items():
            color, dashes = pens[label]
            marker = "o" if len(curve.steps) == 1 else None
            axes.fill_between(curve.steps, curve.low, curve.high, color=color, alpha=0.15, linewidth=0)
            lines += axes.plot(curve.steps, curve.value, color=color, linestyle=dashes, marker=marker)
        axes.set(xlabel=section.unit, ylabel=printable(section.measure))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.margins(x=0.01)
        axes.grid()
        axes.figure.legend(lines, map(_short, curves), loc="outside right upper", frameon=False)
    return svg.getvalue()
