"""From a rollout of whole games to one policy's own, in which each column is one of its seats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.envs.agents.seating import (
    CLOSES,
    FIRST,
    REWARD,
    STATUS,
    TERMINATED,
    TRUNCATED,
    Seating,
    Side,
)
from lightning_rl.functional.tensors import Observation, each, torch_dtype


def seen_by(side: Side, seating: Seating, joint: Observation) -> Observation:
    """A side's part of joint observations, with an axis for its seats."""
    fields, names = side.spaces.fields, seating.fields[side.name]
    return {name: joint[names[name]].to(torch_dtype(dtype)) for name, (_, dtype) in fields.items()}


def by_seat(joint: Rollout, side: Side, seating: Seating, action: Tensor) -> Rollout:
    """A step is valid where it closes the seat's move. `action` is [time, game, seat, ...]."""
    before, after = (
        x[STATUS][:, :, seating.seats[side.name]].flatten(1, 2) for x in (joint.obs, joint.next_obs)
    )
    obs, next_obs = (
        each(lambda part: part.flatten(1, 2), seen_by(side, seating, x)) for x in (joint.obs, joint.next_obs)
    )
    terminated, cut = after[..., TERMINATED] > 0, joint.truncated.repeat_interleave(side.size, 1)
    truncated = (after[..., TRUNCATED] > 0) | (cut & ~terminated)
    flags = terminated, truncated, before[..., FIRST] > 0, after[..., CLOSES] > 0
    return Rollout(obs, action.flatten(1, 2), after[..., REWARD], next_obs, *flags, {})


def as_streams(steps: Rollout, length: Callable[[int], int] | None, open_gaps: bool) -> Rollout:
    """Make what is not valid harmless.

    Args:
        steps: What `by_seat` gives.
        length: For a turn-based game, whose seats wait in mid-episode. Each column's moves are then packed
            together, and this says how many rows to keep, given the most moves that any column has.
        open_gaps: Leave a gap unmarked, for a replay that skips it. Else it ends the steps before it as a
            time limit would, so that they bootstrap from their true successor.
    """
    valid, (count, width) = steps.valid, steps.valid.shape
    time, column = torch.arange(count)[:, None].repeat(1, width), torch.arange(width).repeat(count, 1)
    if length is not None:
        rows = length(int(valid.sum(0).max()))
        time, column = torch.argsort(~valid, dim=0, stable=True)[:rows], column[:rows]
        valid = valid[time, column]
    if valid.any():  # Gaps repeat the valid steps, or they would skew the statistics of the observations.
        chosen = torch.linspace(0, int(valid.sum()) - 1, int((~valid).sum()), dtype=torch.float64).long()
        time[~valid], column[~valid] = time[valid][chosen], column[valid][chosen]

    def taken(part: Any) -> Any:
        return each(lambda tensor: tensor[time, column], part)

    terminated, marked = taken(steps.terminated) & valid, ~valid & (not open_gaps)
    first = taken(steps.first) & valid | marked
    # A time limit of ours can also leave a waiting seat's last move without an outcome.
    broken_off = torch.cat([first[1:], torch.zeros_like(first[:1])]) & ~terminated
    return replace(
        steps,
        obs=taken(steps.obs),
        action=taken(steps.action),
        reward=taken(steps.reward) * valid,
        next_obs=taken(steps.next_obs),
        terminated=terminated,
        truncated=(taken(steps.truncated) | broken_off) & valid | marked,
        first=first,
        valid=valid,
        recorded=taken(steps.recorded),
        log_prob=None if steps.log_prob is None else steps.log_prob[: len(valid)],
    )
