"""Checking an exported file against the trained policy."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from lightning_rl.envs.reading import masks_as_given
from lightning_rl.errors import LightningRLError
from lightning_rl.export.graph import PolicyGraph, Port
from lightning_rl.networks.normalizers import Normalizer
from lightning_rl.spaces import MASK, Leaf

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]

BATCHES = (1, 2, 33)
STEPS = 8
TOLERANCE = 1e-4
# Runtimes round differently, which can turn a near tie between two choices.
MAX_TIES = 0.01


def _observations(
    leaf: Leaf, normalizer: Normalizer | None, batch: int, rng: np.random.Generator
) -> np.ndarray:
    """Values like training's. Far from those, clipped inputs and saturated outputs would hide faults."""
    shape, low, high = (batch, *leaf.shape), leaf.low.astype(float), leaf.high.astype(float)
    if normalizer is not None:
        values = rng.normal(normalizer.mean.numpy(), normalizer.variance.sqrt().numpy(), shape)
    else:
        top = high + (leaf.dtype.kind != "f")
        inside = rng.uniform(np.where(leaf.bounded, low, 0), np.where(leaf.bounded, top, 0), shape)
        values = np.where(leaf.bounded, inside, rng.normal(np.clip(0, low, high), 1, shape))
    return (values if leaf.dtype.kind == "f" else np.floor(values)).clip(low, high).astype(leaf.dtype)


def _masks(choices: list[int], batch: int, rng: np.random.Generator) -> np.ndarray:
    mask = rng.random((batch, sum(choices))) < 0.5
    for end, count in zip(itertools.accumulate(choices), choices, strict=True):
        mask[np.arange(batch), end - 1 - rng.integers(count, size=batch)] = True
    return mask


def _refuse(what: str) -> LightningRLError:
    return LightningRLError(f"The exported policy differs from the trained one: {what}. Nothing was written.")


def _deviation(port: Port, got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The largest difference in each row."""
    if got.shape != wanted.shape or got.dtype != port.dtype:
        raise _refuse(f"{port.name} is {got.dtype}{list(got.shape)}, not {port.dtype}{list(wanted.shape)}")
    deviation = np.abs(got.astype(float) - wanted.astype(float)).reshape(len(got), -1).max(1)
    if port.dtype.kind == "f":
        allowed = max(TOLERANCE, np.finfo(port.dtype).eps) * max(1, float(np.abs(wanted).max()))
        if not (deviation <= allowed).all():
            raise _refuse(f"{port.name} is off by {deviation.max():.3g}")
    return deviation


@torch.no_grad()
def verify(graph: PolicyGraph, run: Runner) -> float:
    """Feed both the same sequences, each carrying its own state. Returns the largest continuous error."""
    policy, spaces, rng = graph.policy, graph.policy.needed_spaces, np.random.default_rng(0)
    normalizers = [
        next((part for part in reader.modules() if isinstance(part, Normalizer)), None)
        for reader in policy.preprocess.inputs
    ]
    deviations: dict[Port, list[float]] = {port: [] for port in graph.outputs}
    for batch in BATCHES:
        state = policy.initial_state(batch)
        carried = [np.zeros((batch, *port.shape), port.dtype) for port in graph.states]
        for step in range(STEPS):
            first = rng.random(batch) < (0.2 if step else 1)
            raw = [_observations(x, n, batch, rng) for x, n in zip(spaces.inputs, normalizers, strict=True)]
            obs = {x.name: part.astype(x.stored_dtype) for x, part in zip(spaces.inputs, raw, strict=True)}
            if graph.masks:
                obs[MASK] = _masks(spaces.choices, batch, rng) | (spaces.mask_sources < 0)
                given = masks_as_given(spaces, obs[MASK])
                raw += [given[port.name].astype(port.dtype) for port in graph.masks]
            tensors = {name: torch.from_numpy(part) for name, part in obs.items()}
            actions, state = policy(tensors, state, torch.from_numpy(first), True)
            results = run([*raw, *carried, first] if graph.states else raw)
            carried = results[len(actions) :]
            wanted = [*actions, *(state[name] for name in graph.carried)]
            for port, got, part in zip(graph.outputs, results, wanted, strict=True):
                deviations[port] += _deviation(port, got, part.numpy()).tolist()
            for port, leaf, got in zip(graph.actions, spaces.action.leaves, results, strict=False):
                if not ((leaf.low <= got) & (got <= leaf.high)).all():
                    raise _refuse(f"{port.name} left the action space")
    for port, rows in deviations.items():
        if port.dtype.kind != "f" and np.count_nonzero(rows) > MAX_TIES * len(rows):
            raise _refuse(f"{port.name} is another in {np.count_nonzero(rows)} of {len(rows)} cases")
    return max((max(deviations[port]) for port in graph.actions if port.dtype.kind == "f"), default=0.0)
