"""The arithmetic of choosing tasks, and of judging a sequence of them."""

import math
from collections.abc import Sequence

import numpy as np


def slope(points: Sequence[Sequence[float]]) -> float | None:
    """The least-squares slope through (step, return) points; None without two different steps."""
    if len({step for step, _ in points}) < 2:
        return None
    steps, returns = np.array(points, float).T
    steps = steps - steps[0]  # Exact, where the mean of large steps is not.
    steps -= steps.mean()
    # From the first return, so that equal ones give exactly 0.
    return float(steps @ (returns - returns[0]) / (steps @ steps))


def chances(gains: Sequence[float | None], epsilon: float, temperature: float | None) -> list[float]:
    """Each task's chance: ε spread evenly, and the rest by a softmax of the gains or on the largest.

    Tasks with no gain yet come first. Ties share equally, so the list's order has no effect.
    """
    values = np.array([math.inf if gain is None else gain for gain in gains])
    top = values.max()
    favour = values == top if temperature is None or top == math.inf else np.exp((values - top) / temperature)
    return (epsilon / len(values) + (1 - epsilon) * favour / favour.sum()).tolist()


def sequence_metrics(matrix: Sequence[Sequence[float]]) -> dict[str, float]:
    """From every task's score at the start (row 0) and after each task so far (row k + 1 after task k)."""
    start, after = np.array(matrix[0]), np.array(matrix[1:])
    done, final = len(after), after[-1]
    metrics = {"average": final[:done].mean()}
    if earlier := range(done - 1):
        metrics |= {
            "forgetting": np.mean([after[task:-1, task].max() - final[task] for task in earlier]),
            "backward_transfer": np.mean([final[task] - after[task, task] for task in earlier]),
            "forward_transfer": np.mean([after[task, task + 1] - start[task + 1] for task in earlier]),
        }
    return {name: float(value) for name, value in metrics.items()}
