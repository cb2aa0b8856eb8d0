"""Refusing a data set that lacks what an algorithm learns from."""

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.data.datasets.table import Table
from lightning_rl.errors import ConfigError

ADVICE = {
    "rewards": "Name them with --data.columns.rewards.",
    "terminals": "Name them with --data.columns.terminals, or set that to null if no episode terminates.",
}


def check_demands(algorithm: Algorithm, table: Table) -> None:
    needs, name = algorithm.needs, type(algorithm).__name__
    if needs.rewards and (missing := [role for role in ADVICE if role in table.lacks]):
        raise ConfigError(
            f"{name} needs {' and '.join(missing)}, which {table.name} lacks. {ADVICE[missing[0]]} To clone "
            "its actions instead, use --model BC with --data.dataset."
        )
    groups = needs.replay and needs.replay.groups
    within = {"--model.frame_stack": algorithm.frame_stack > 1, name: groups and groups.by == "episode"}
    if "ends" in table.lacks and (what := next(filter(within.get, within), None)):
        raise ConfigError(
            f"{what} needs to know where episodes end, which {table.name} does not say. Name its "
            "--data.columns.dones or --data.columns.episodes, or pass --data.columns.terminals null if it is "
            "one episode. BC on single frames needs neither."
        )
