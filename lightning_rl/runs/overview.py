"""The description on a run's page in MLflow: what was trained, how it ended, and its curve."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

CURVE = "curve.svg"
#: The curve is of the first of these that the run has logged.
HEADLINES = ("eval/return", "holdout/loss", "train/return")
WIDTH, HEIGHT, LEFT, MARGIN = 520, 190, 64, 26
MAX_POINTS = 500


def headline(summary: Mapping[str, Any]) -> str | None:
    return next((name for name in HEADLINES if name in summary.get("metrics", ())), None)


def _text(value: object) -> str:
    """As Markdown that shows just that."""
    escaped = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*_\[\]|~!:@]", lambda found: f"&#{ord(found[0])};", escaped)


def describe(
    request: Mapping[str, Any], summary: Mapping[str, Any], run_id: str, parent: str | None = None
) -> str:
    """In Markdown. `summary` is empty while the run is live; a copy has a `parent`."""
    options, lines = request.get("current", {}), []
    dataset = request.get("dataset") or {}
    subject = dataset["name"] if dataset.get("offline") else options.get("data.env")
    what = f"**{_text(options['model'])}** on **{_text(subject)}**" if subject else "The run"
    if not summary:
        lines.append(f"{what}.")
    else:
        status, metrics, best = summary["status"], summary["metrics"], summary.get("best")
        lines.append(
            f"{what}: {status} at step {summary.get('step', 0):,}, after {summary['wall_seconds']:,.0f} s."
        )
        if name := headline(summary):
            last = [f"`{x}` **{metrics[x]:,.5g}**" for x in (name, "eval/success_rate") if x in metrics]
            lines.append(f"At the end, {' and '.join(last)}.")
            if best:
                lines[-1] += f" The logged model is from step {best['step']:,}, which evaluated best."
            lines.append(f"![{name}](get-artifact?path={CURVE}&run_uuid={run_id})")
    if parent:
        lines.append(f"It began as a copy of {_text(parent)}.")
    if command := request.get("command"):
        # Inline, since a block would not wrap. More backticks than it holds keep it whole.
        fence = "`" * (max(map(len, re.findall("`+", command[:2000])), default=0) + 1)
        lines.append(f"Command: {fence} {' '.join(command[:2000].split())} {fence}")
    return "\n\n".join(lines)


def draw_curve(name: str, curve: Sequence[tuple[int, float]]) -> str:
    """As SVG. Importing Matplotlib for it would hold up the end of every run by most of a second."""
    points = [point for point in curve if math.isfinite(point[1])] or [(0, 0.0)]
    points = [*points[: -1 : len(points) // MAX_POINTS + 1], points[-1]]
    end, values = max(points[-1][0], 1), [value for _, value in points]
    low, high, bottom, right = min(values), max(values), HEIGHT - MARGIN, WIDTH - MARGIN

    def place(step: int, value: float) -> str:
        share = (value - low) / (high - low) if high > low else 0.5
        return f"{LEFT + (right - LEFT) * step / end:.1f},{bottom - (bottom - MARGIN) * share:.1f}"

    labels = [
        (LEFT, MARGIN - 10, "start", html.escape(name)),
        (LEFT - 6, MARGIN + 4, "end", f"{high:,.4g}"),
        (LEFT - 6, bottom, "end", f"{low:,.4g}"),
        (LEFT, bottom + 16, "start", "0"),
        (right, bottom + 16, "end", f"step {end:,}"),
    ]
    line = " ".join(place(*point) for point in (points[0], *points))
    texts = "".join(
        f'<text x="{x}" y="{y}" text-anchor="{side}">{text}</text>' for x, y, side, text in labels
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" fill="#888" '
        f'font-family="sans-serif" font-size="12">{texts}'
        f'<path d="M{LEFT},{MARGIN}V{bottom}H{right}" fill="none" stroke="#888"/>'
        f'<polyline points="{line}" fill="none" stroke="#2b7bba" stroke-width="2.5" stroke-linecap="round"/>'
        "</svg>"
    )
