"""Making a navigator from trained runs."""

import os
from typing import Any

import torch
from torch import nn

from lightning_rl.config.schema import Count, check_options
from lightning_rl.errors import CheckpointError
from lightning_rl.features.navigation.navigator import Navigator
from lightning_rl.features.navigation.networks import DistanceNetwork, LocomotionNetwork
from lightning_rl.features.navigation.trajectories import TrajectoryBuffer
from lightning_rl.runs.loading import load_checkpoint, weights_under
from lightning_rl.spaces import Spaces

RunName = str | os.PathLike[str]


def _load(run: RunName, name: str, network_class: type[nn.Module]) -> tuple[Any, Spaces, dict[str, Any]]:
    saved = load_checkpoint(run)
    weights = weights_under(saved["state_dict"], f"extensions.{name}.network.")
    if not weights:
        raise CheckpointError(f"{run} has no {name} network. Train one with --{name}.enabled true.")
    if "extensions" not in saved:
        raise CheckpointError(f"{run} holds only weights. Pass a run folder, or its last.ckpt.")
    snapshot = saved["extensions"][0][name]["snapshot"]
    spaces = Spaces.from_description(saved["policy"]["spaces"])
    with torch.random.fork_rng(devices=[]):
        network = network_class(spaces, **snapshot["sizes"])
    network.load_state_dict(weights)
    return network, spaces, snapshot["trails"]


def load_navigator(run: RunName, locomotion: RunName | None = None, landmarks: Count = 2048) -> Navigator:
    """Return a policy that walks to any goal in the part of the world that a run has recently seen.

    It plans over a graph of landmarks, which are observations spread over the steps that the run kept.

    Args:
        run: The folder of a run that trained a distance network.
        locomotion: The folder of a run that trained a locomotion network. Default: the same run.
        landmarks: The largest number of landmarks. With too few, distant places that look alike share one.
    """
    check_options(load_navigator, "", locals())
    distance, spaces, kept = _load(run, "distance", DistanceNetwork)
    walker, other, _ = _load(run if locomotion is None else locomotion, "locomotion", LocomotionNetwork)
    named_alike = {x.name: x.path for x in spaces.inputs} == {x.name: x.path for x in other.inputs}
    if not (named_alike and other.like(spaces).same_as(spaces)):
        raise CheckpointError(f"{run} has {spaces.summary()}, but {locomotion} has {other.summary()}.")
    if not kept["time"]:
        raise CheckpointError(f"{run} was saved before its first step.")
    rows, num_envs = kept["columns"][0].shape[:2]
    buffer = TrajectoryBuffer(spaces, rows * num_envs, num_envs)
    buffer.load_state_dict(kept)
    steps, navigator = buffer.spans(), Navigator(other, distance, walker).eval().requires_grad_(False)
    navigator.survey(buffer.observations(steps.time, steps.env), steps.time < steps.end, landmarks)
    return navigator
