"""`tune`: search for hyperparameters with Optuna."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated

from lightning_rl.cli import program
from lightning_rl.cli.common.launching import MAX_RUNS, add_engine_options, launching, make_pool
from lightning_rl.cli.common.parser import Parser, count, number, whole
from lightning_rl.config.files import read_yaml
from lightning_rl.config.layers import read_request
from lightning_rl.config.schema import between
from lightning_rl.errors import TrainingError, missing_extra
from lightning_rl.studies import configs
from lightning_rl.studies.results import LOSSES, METRIC
from lightning_rl.studies.space import read_space

EXAMPLE = """\
It needs the `tune` extra. Every other option is passed to fit. Running the same command again resumes
the search.

example:
  %(prog)s --config ppo/cartpole --space space.yaml --trials 30 --jobs 2

an example of space.yaml:
  model.lr: {low: 1e-4, high: 1e-2, log: true}
  model.epochs: {low: 2, high: 10, step: 2}
  model.hidden: [[64, 64], [256, 256]]
"""
OBJECTIVES = {"final": "final {}", "curve": "mean {} over the budget"}


def parser() -> Parser:
    usage = "[--config PRESET_OR_FILE] [FIT OPTIONS] --space FILE --trials N [OPTIONS]"
    parser = Parser("tune", usage, EXAMPLE)
    add = parser.add_argument
    add(
        "--space",
        type=Path,
        required=True,
        metavar="FILE",
        help="a YAML file with the options of fit to search, each with a range or a list of choices",
    )
    add(
        "--trials",
        type=count,
        required=True,
        metavar="N",
        help="the total number of trials, pruned and failed ones included. A larger number extends the "
        "search",
    )
    add_engine_options(parser)
    seeds = number(Annotated[int, between(0, MAX_RUNS)])
    add(
        "--confirm_seeds",
        type=seeds,
        default=3,
        metavar="N",
        help="the number of new seeds on which the best options are trained again; 0 skips that; default: 3",
    )
    add(
        "--metric",
        default=METRIC,
        metavar="NAME",
        help=f"the logged metric that scores a trial; default: {METRIC}",
    )
    add(
        "--minimize",
        action="store_true",
        help="a lower score is better, as it always is for a metric under `holdout/` or `loss/`",
    )
    add(
        "--objective",
        choices=OBJECTIVES,
        help="`final` is the metric's last value. `curve` is its mean over the budget, which rewards "
        "learning sooner; default: `curve` with --solved.at, else `final`",
    )
    add(
        "--pruner",
        choices=("median", "none"),
        default="median",
        help="with `median`, a trial is stopped if its best evaluation so far is worse than the median of "
        "the complete trials. That is checked at each tenth of the budget, from the third on; "
        "default: median",
    )
    add(
        "--startup_trials",
        type=count,
        default=5,
        metavar="N",
        help="the number of first trials that are drawn at random and never pruned. Optuna's TPE sampler "
        "proposes the rest; default: 5",
    )
    add(
        "--seed",
        type=whole,
        default=0,
        metavar="N",
        help="the seed of the sampler. With one job, a search repeats exactly; default: 0",
    )
    add(
        "--tune_dir",
        type=Path,
        metavar="PATH",
        help="the search's folder, which holds `best.yaml`, `trials.csv`, `trials/`, `confirm/` and "
        "`optuna.db`; default: under `mlruns/searches/`, named after the options",
    )
    return parser


def main(args: list[str]) -> None:
    options, rest = parser().split(args, {"run_dir": "--tune_dir", "seeds": "--confirm_seeds"})
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("tune", "tune")
    request = read_request(rest)
    space = read_space(read_yaml(options.space.expanduser()), str(options.space))
    dimensions = {name: dimension.describe() for name, dimension in space.items()}
    minimize = options.minimize or options.metric.startswith(LOSSES)
    goal = [options.metric, minimize] if minimize or options.metric != METRIC else []
    name = configs.default_name(
        request.config, request.extra, dimensions, options.objective, options.seed, *goal
    )
    path = (options.tune_dir or Path("mlruns", "searches", name)).expanduser()
    with launching(make_pool(options, max(options.trials, options.confirm_seeds)), request.extra) as launcher:
        from lightning_rl.studies.tune import Search, show_score, tune

        search = Search(
            options.trials,
            options.objective,
            options.pruner != "none",
            options.startup_trials,
            options.seed,
            options.confirm_seeds,
            options.metric,
            minimize,
        )
        result = tune(launcher, path, [request.config], space, search)
    measure = OBJECTIVES[result.objective].format(
        "evaluation return" if search.metric == METRIC else search.metric
    )
    print(f"\nTrial {result.trial} is the best, by its {measure}{' (less is better)' * minimize}:")
    for name, value in result.params.items():
        print(f"  --{name} {shlex.quote(configs.show(value))}")
    print(f"  In the search:  {show_score(result.value)}")
    if result.confirmed:
        interval = " [95% interval]" if result.confirmed.has_interval else ""
        print(f"  On new seeds:   {result.confirmed}, as IQM{interval}")
    print(f"  Preset:         {result.preset}")
    print(f"  Next:           {program()} sweep --config {shlex.quote(str(result.preset))}")
    if result.failures:
        raise TrainingError(
            f"{result.failures} confirmation run(s) failed. The same command tries them again."
        )
