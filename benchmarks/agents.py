"""The presets for several agents, on PettingZoo's own games. The scores are kept in `recorded/`."""

import argparse
import functools
import json
import pkgutil
import statistics
from pathlib import Path

import numpy as np

import lightning_rl as rl
from benchmarks import launch, report, trials
from benchmarks.workloads import EVALUATION_SEED_OFFSET
from lightning_rl.config.files import presets, read_yaml
from lightning_rl.envs.controllers import LINES
from lightning_rl.runs.folder import RunFolder, read_json
from lightning_rl.runs.journal import read_curve

GAMES = 1000
RECORD = report.RECORDED / "agents.json"
RETURN = {"Return per agent": "return"}
#: By preset: what is reported, and `evaluate`'s name for it.
TASKS = {
    "spread": RETURN,
    "speaker": RETURN,
    "tictactoe": {"Lost to minimax": "opponent/minimax/losses", "Lost to random": "opponent/random/losses"},
    "connect-four": {"Won against random": "wins"},
}

Cells = frozenset[int]


def random_return(factory: str, seed: int) -> float:
    """Per agent, in a parallel game."""
    env, total = pkgutil.resolve_name(factory)(), 0.0
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seed + number)
    for game in range(GAMES):
        env.reset(seed=seed + game)
        while env.agents:
            total += sum(
                env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1].values()
            )
    return total / GAMES / len(env.possible_agents)


def games_lost(policy: rl.Policy) -> int:
    """Of all the games of tic-tac-toe that any opponent could play against it, from both seats."""

    def has_line(cells: Cells) -> bool:
        return any(line <= cells for line in LINES)

    @functools.cache
    def on_its_turn(own: Cells, other: Cells) -> int:
        if has_line(other) or len(own | other) == 9:
            return has_line(other)
        board = np.array([[cell in own, cell in other] for cell in range(9)], np.int8)
        seen = {"observation": board.reshape(3, 3, 2), "action_mask": 1 - board.sum(1, dtype=np.int8)}
        return after_its_move(own | {int(policy.predict(seen)[0])}, other)

    def after_its_move(own: Cells, other: Cells) -> int:
        free = () if has_line(own) else set(range(9)) - own - other
        return sum(on_its_turn(own, other | {cell}) for cell in free)

    return on_its_turn(Cells(), Cells()) + after_its_move(Cells(), Cells())


def trial(name: str, seed: int, folder: Path) -> trials.Result:
    summary = trials.train(["--config", f"marl/{name}"], seed, folder)
    scored = trials.evaluate(folder, GAMES, seed)
    found = {label: scored[metric] for label, metric in TASKS[name].items()}
    if TASKS[name] is RETURN:
        factory = read_yaml(presets()[f"marl/{name}"])["data"]["env"]
        found["Return of random play"] = random_return(factory, EVALUATION_SEED_OFFSET + seed * GAMES)
    elif name == "tictactoe":
        found["Games that it can lose at all"] = games_lost(rl.load_policy(folder))
    else:
        ratings = [rating for _, rating in read_curve(RunFolder(folder).metrics, "eval/rating")]
        found["Rating at the first snapshot"] = ratings[0]
        found |= {"Rating halfway": ratings[len(ratings) // 2 - 1], "Rating at the end": ratings[-1]}
    return {
        "returns": [next(iter(found.values()))],
        "metrics": found | {"Minutes": summary["wall_seconds"] / 60},
    }


def table(results: dict[str, list[dict[str, float]]]) -> str:
    return report.table(
        [
            {
                "Preset": "" if place else f"`marl/{name}`",
                "Measure": label,
                "Mean": f"{statistics.fmean(run[label] for run in runs):.3g}",
                "Each seed": "; ".join(f"{run[label]:.3g}" for run in runs),
            }
            for name, runs in results.items()
            for place, label in enumerate(runs[0])
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    trials.add_arguments(parser, launch.WORK / "agents")
    trials.add_seed_arguments(parser)
    plan = trials.Plan(args := parser.parse_args())
    runs = {name: plan.add(f"{name}/", trials.seeds(args, 3), trial, name) for name in args.tasks}
    trials.exit_on_failures(plan.run())
    results = {name: [trials.kept(run.path)["metrics"] for run in seeds] for name, seeds in runs.items()}
    if trials.published_seeds(args):
        RECORD.write_text(json.dumps(read_json(RECORD) | results, indent=1) + "\n", encoding="utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
