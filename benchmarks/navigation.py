"""The distance and locomotion networks and the navigator, against the maze's true shortest paths."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from benchmarks import report, trials
from benchmarks.exploration import add_arguments, run_all
from lightning_rl import load_navigator
from lightning_rl.envs.builtin.rooms import Rooms
from lightning_rl.envs.positions import floor_plan
from lightning_rl.features.navigation.navigator import Navigator

TRIPS = 500
#: The least and most actions on the shortest way to a goal. A trip may take `PATIENCE` times as many.
NEAR, FAR = (2, 5), (20, 60)
PATIENCE = 4
#: Landmarks for a graph that cannot give every view its own.
FEWER = 400
LENGTHS = np.arange(21)


class Atlas:
    """Every pose in a maze, with its view and where each action leads."""

    def __init__(self, env: Rooms) -> None:
        self.free = np.asarray(floor_plan(env))
        poses = [(x, y, turn) for x, y in np.argwhere(self.free).tolist() for turn in range(4)]
        number, views, moves = {pose: index for index, pose in enumerate(poses)}, [], []
        for x, y, turn in poses:
            for action in range(3):
                env.agent_pos, env.agent_dir = (x, y), turn
                view = env.gen_obs()["image"]
                env.step(action)
                moves.append(number[*env.agent_pos, env.agent_dir])
            views.append(view)
        self.poses, self.views, self.moves = np.array(poses), np.array(views), np.reshape(moves, (-1, 3))
        links = csr_array((np.ones(len(moves)), (np.arange(len(moves)) // 3, moves)))
        self.lengths = shortest_path(links, unweighted=True)

    def trips(self, lengths: tuple[int, int], count: int, rng: np.random.Generator) -> np.ndarray:
        """Starts and goals, in different cells."""
        apart = (self.poses[:, None, :2] != self.poses[None, :, :2]).any(-1)
        return rng.choice(
            np.argwhere(apart & (self.lengths >= lengths[0]) & (self.lengths <= lengths[1])), count
        ).T

    def success(self, navigator: Navigator, trips: np.ndarray, plan: bool, shuffle: bool = False) -> float:
        """The share of trips that enter the goal's cell in time."""
        (at, goal), state = trips, None
        navigator.set_goal(self.views[np.roll(goal, shuffle)], plan)
        allowed, arrived = PATIENCE * self.lengths[at, goal], np.zeros(len(at), bool)
        for step in range(int(allowed.max())):
            action, state = navigator.predict(self.views[at], state, deterministic=False)
            at = self.moves[at, action]
            arrived |= (self.poses[at, :2] == self.poses[goal, :2]).all(1) & (step < allowed)
        return float(arrived.mean())

    @torch.no_grad()
    def distances(self, navigator: Navigator) -> list[float]:
        """The mean learned distance of the pairs at each of `LENGTHS`."""
        (name,) = navigator.spaces.fields
        embeddings = navigator.distance.embedding({name: torch.from_numpy(self.views)})
        learned = (torch.cdist(embeddings, embeddings) ** 2 - navigator.distance.offset).sigmoid().numpy()
        return [float(learned[self.lengths == length].mean()) for length in LENGTHS]


def measure(navigator: Navigator, atlas: Atlas, seed: int, count: int = TRIPS) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    near, far = atlas.trips(NEAR, count, rng), atlas.trips(FAR, count, rng)
    return {
        "Near goals reached": atlas.success(navigator, near, plan=False),
        "Near goals, shuffled": atlas.success(navigator, near, plan=False, shuffle=True),
        "Far goals, with the graph": atlas.success(navigator, far, plan=True),
        "Far goals, locomotion alone": atlas.success(navigator, far, plan=False),
    }


def draw(curves: list[list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3), layout="constrained")
    axes: Any = figure.add_subplot(xlabel="Actions on the shortest path", ylabel="Mean learned distance")
    axes.plot(LENGTHS, np.transpose(curves), "C0", alpha=0.6, linewidth=1)
    axes.set(xticks=LENGTHS[::5], ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)

    atlas, results, curves = Atlas(Rooms()), [], []
    runs = zip(*run_all(["explore/distance", "explore/locomotion"], args).values(), strict=True)
    for seed, (distance, locomotion) in zip(trials.seeds(args), runs, strict=True):
        navigator = load_navigator(distance.path, locomotion.path)
        metrics = distance.read_summary()["metrics"] | locomotion.read_summary()["metrics"]
        accuracies = {
            f"Held-out accuracy of {name}": 1 - metrics[f"explore/{name}_test_error"]
            for name in ("distance", "locomotion")
        }
        coarse = measure(load_navigator(distance.path, locomotion.path, FEWER), atlas, seed)
        fewer = {f"Far goals, with {FEWER} landmarks": coarse["Far goals, with the graph"]}
        results.append(accuracies | measure(navigator, atlas, seed) | fewer)
        curves.append(atlas.distances(navigator))
    rows = [{"": name, "Each seed": report.listing((r[name] for r in results), ".1%")} for name in results[0]]
    rising = sum(bool((np.diff(curve) > 0).all()) for curve in curves)
    note = f"The distance rises with each path length up to {LENGTHS[-1]} on {rising} of {len(curves)} seeds."
    report.publish("navigation", rows, {"results": results, "curves": curves}, [note])
    draw(curves, report.images(trials.published_seeds(args)) / "explore-distance.png")


if __name__ == "__main__":
    main()
