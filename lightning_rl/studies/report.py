"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import base64
from pathlib import Path

import jinja2

from lightning_rl.runs.folder import write_text
from lightning_rl.studies import configs, figures, statistics
from lightning_rl.studies.comparison import Comparison
from lightning_rl.studies.tables import Table, improvement_table, score_table

PAGE = """\
{% macro show(table, keyed=false) %}
<div class="scroll"><table>
<thead><tr>
{% for column in table.columns %}<th{% if loop.index > table.names %} class="n"{% endif %}>{{ column }}</th>
{% endfor %}</tr></thead>
<tbody>
{% for row in table.rows %}<tr>
{% for cell in row %}<td{% if loop.index > table.names %} class="n"{% endif %}>
{%- if keyed and loop.index <= table.names %}<i style="background: {{ pens[cell][0] }}"></i>{% endif %}
{{- cell }}</td>{% endfor %}</tr>
{% endfor %}</tbody>
</table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 60rem;
       margin: 0 auto; padding: 2rem 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; margin: 0; }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .6rem; }
.note, figcaption { color: #59636e; font-size: .875rem; margin: .3rem 0; }
.warnings { background: #fff8e1; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .35rem .7rem; border-bottom: 1px solid #e6e9ec; }
th { font-size: .85rem; color: #59636e; border-bottom: 2px solid #d1d9e0; }
.n { text-align: right; }
td.n { white-space: nowrap; }
td i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .5em; }
.options th { overflow-wrap: anywhere; min-width: 4rem; }
figure { margin: 1.4rem 0; }
img { display: block; width: 100%; min-width: 36rem; }
summary { cursor: pointer; font-weight: 600; margin: 1.4rem 0 .6rem; }
footer { margin-top: 2.5rem; }
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p class="note">Each run is scored by its last {{ comparison.metric }}. Higher is better.</p>
{% if comparison.warnings %}
<ul class="warnings" aria-label="Warnings">
{% for warning in comparison.warnings %}<li>{{ warning }}</li>{% endfor %}
</ul>
{% endif %}
{% for section, table, scores, curves in sections %}
<h2>{{ section.title }}</h2>
{{ show(table, keyed=true) }}
{% if "Solved" in table.columns %}
<p class="note">Steps and seconds are medians over all runs, so they are known only if most were solved.</p>
{% endif %}
<figure><div class="scroll"><img alt="Final scores on {{ section.title }}" src="{{ scores | svg }}"></div>
<figcaption>Dots are runs, the line is their interquartile mean, and the bar is its 95% interval.</figcaption>
</figure>
{% if curves %}
<figure><div class="scroll"><img alt="Learning curves on {{ section.title }}" src="{{ curves | svg }}"></div>
<figcaption>The interquartile mean during training, with its 95% band.
{% if "Solved" in table.columns %}A run that stopped when solved keeps its last value.{% endif %}
</figcaption></figure>
{% endif %}
{% endfor %}
{% if improvements.rows %}
<h2>{{ improvements.title }}</h2>
{{ show(improvements, keyed=true) }}
<p class="note">The chance that a run of X ends above a run of Y on the same task; a tie counts half.
X counts as better if the whole interval is above 0.5. Among many pairs, some will be by chance.</p>
{% endif %}
{% if options.rows %}
<h2>{{ options.title }}</h2>
<div class="options">{{ show(options) }}</div>
{% endif %}
<details><summary>{{ runs.title }}</summary>{{ show(runs) }}</details>
<footer class="note">The interquartile mean (IQM) averages the middle half of the runs. Intervals are from a
percentile bootstrap, stratified by task, with {{ resamples }} resamples.
</footer>
</body>
</html>
"""


def write_report(path: Path, comparison: Comparison, title: str) -> None:
    pens = figures.pens_for(list(comparison.groups))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["svg"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    page = environment.from_string(PAGE).render(
        title=title,
        comparison=comparison,
        pens=pens,
        sections=[
            (part, score_table(part), figures.scores_chart(part, pens), figures.curves_chart(part, pens))
            for part in comparison.sections
        ],
        improvements=improvement_table(comparison.improvements),
        options=_options_table(comparison),
        runs=_runs_table(comparison),
        resamples=f"{statistics.RESAMPLES:,}",
    )
    write_text(path, page.lstrip())


def _options_table(comparison: Comparison) -> Table:
    groups = [[configs.essentials(run.options) for run in runs] for runs in comparison.groups.values()]
    rows = []
    for name in dict.fromkeys(name for group in groups for options in group for name in options):
        cells = [", ".join(sorted({configs.show(run.get(name)) for run in group})) for group in groups]
        if len(set(cells)) > 1:
            rows.append([name, *cells])
    return Table("Options that differ", ["Option", *comparison.groups], rows, 1 + len(groups))


def _runs_table(comparison: Comparison) -> Table:
    columns = ["Group", "Task", "Run", "Status", "Seed", "Steps", "Seconds", comparison.metric]
    rows = []
    for label, runs in comparison.groups.items():
        for run in runs:
            steps, seconds = run.step, run.summary.get("wall_seconds")
            score = run.score(comparison.metric)
            cells = [label, run.task, run.source, run.status, str(run.options.get("seed"))]
            cells.append("-" if steps is None else f"{steps:,}")
            cells += ["-" if value is None else statistics.number(value) for value in (seconds, score)]
            rows.append(cells)
    return Table("Every run", columns, rows, 4)
