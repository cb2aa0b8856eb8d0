"""`compare`: compare sweeps or runs, with intervals and curves."""

import math
from pathlib import Path

from lightning_rl.cli.common.options import add_mlflow_options, mlflow_settings
from lightning_rl.cli.common.parser import Parser
from lightning_rl.config.files import read_yaml
from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies import configs

EXAMPLE = """\
It prints the tables, writes `report.html` and `runs.csv`, and logs both files to MLflow.

examples:
  %(prog)s runs/baseline runs/tuned --output report
  %(prog)s PPO=runs/ppo_a PPO=runs/ppo_b SAC=runs/sac_a SAC=runs/sac_b
  %(prog)s --experiment lightning_rl
"""


def parser() -> Parser:
    parser = Parser("compare", "([LABEL=]FOLDER... | --experiment NAME) [OPTIONS]", EXAMPLE)
    add = parser.add_argument
    add(
        "folders",
        nargs="*",
        metavar="FOLDER",
        help="the folder of a sweep, of a search, of a run or of several runs. Folders with the same "
        "`LABEL=` before them form one group; default: the runs of --experiment",
    )
    add(
        "--experiment",
        metavar="NAME",
        help="compare the runs of this MLflow experiment instead, except the trials of searches; default: "
        "the runs in the folders",
    )
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help="the folder for `report.html` and `runs.csv`; default: under `mlruns/comparisons/`",
    )
    add(
        "--metric",
        default="eval/return",
        metavar="NAME",
        help="the metric whose last value is a run's score; default: eval/return",
    )
    add(
        "--minimize",
        action="store_true",
        help="a lower score is better, as it always is for a metric under `holdout/` or `loss/`",
    )
    add(
        "--bounds",
        type=Path,
        metavar="FILE",
        help="a YAML file with lines like `CartPole-v1: [22, 500]`, the scores that count as 0 and 1 when "
        "tasks are pooled; default: each task's worst and best run",
    )
    add_mlflow_options(parser)
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    if bool(options.folders) == bool(options.experiment):
        raise ConfigError("Name the folders to compare, or an --experiment, but not both.")
    bounds = _read_bounds(options.bounds) if options.bounds else None

    from lightning_rl.studies.comparison import compare
    from lightning_rl.studies.groups import group_runs, read_groups
    from lightning_rl.studies.report import write_report
    from lightning_rl.studies.results import read_experiment
    from lightning_rl.studies.spreadsheet import write_runs
    from lightning_rl.studies.tables import print_comparison, printable
    from lightning_rl.studies.tracking import StudyRun

    if options.experiment:
        options.mlflow_experiment = options.mlflow_experiment or options.experiment
        settings = mlflow_settings(options, None)
        groups = group_runs(read_experiment(settings["tracking_uri"], options.experiment, options.metric))
    else:  # The report is logged beside the first of the runs.
        groups = read_groups(options.folders, options.metric)
        settings = mlflow_settings(options, RunFolder(next(iter(groups.values()))[0].source))
    comparison = compare(groups, options.metric, bounds, options.minimize)
    print_comparison(comparison)
    for warning in comparison.warnings:
        notices.warning(f"Warning: {printable(warning)}")
    name = configs.digest([options.folders, options.experiment, options.metric, *["min"] * options.minimize])
    output = (options.output or Path("mlruns", "comparisons", name)).expanduser()
    report, table = output / "report.html", output / "runs.csv"
    title = options.experiment or (
        " vs ".join(groups) if len(groups) <= 2 else f"{len(groups)} groups compared"
    )
    try:
        write_report(report, comparison, title)
        write_runs(table, groups)
    except OSError as error:
        raise ConfigError(f"Cannot write to --output {output}: {error.strerror}.") from error
    print(f"  Report:  {report}\n  Runs:    {table}", flush=True)
    with StudyRun(settings, "compare", f"compare {title}"[:200]) as run:
        run.log_file(report)
        run.log_file(table)
        for row in comparison.sections[0].rows:
            run.log_metrics(row.iqm.as_metrics(f"compare/{row.label[:200]}/iqm"))
    if run.live:
        print(f"  MLflow:  run {run.id} in the experiment {settings['experiment']}")


def _read_bounds(path: Path) -> dict[str, list[float]]:
    bounds = read_yaml(path.expanduser())
    for task, pair in bounds.items():
        numbers = isinstance(pair, list) and all(type(x) in (int, float) and math.isfinite(x) for x in pair)
        if not (numbers and len(pair) == 2 and pair[0] < pair[1]):
            raise ConfigError(f"In {path}, {task} must be [low, high] with low below high, but is {pair}.")
    return {str(task): pair for task, pair in bounds.items()}
