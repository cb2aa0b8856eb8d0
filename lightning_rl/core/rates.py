"""Learning rates under a schedule, under the user's own changes, and across a resume."""

from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

from lightning_rl.functional.schedules import Schedule, anneal
from lightning_rl.imports import plain

# Our entries in a parameter group, where they are checkpointed with it.
CONFIGURED, SCHEDULED = "configured", "scheduled"


def follow_schedule(optimizer: Optimizer, schedule: Schedule, progress: float) -> None:
    """Scale each group's own rate. One that was set since the last call falls on from that value."""
    share = anneal(schedule, progress, 1.0)
    for group in _with_rates(optimizer):
        full, last_share, last = group.get(SCHEDULED, (None, 1.0, None))
        if (rate := float(group["lr"])) != last:
            full = rate / (last_share or 1.0)
        if (wanted := anneal(schedule, progress, full)) != rate:
            group["lr"] = wanted
        group[SCHEDULED] = (full, share, wanted)


def settle_rates(optimizer: Optimizer) -> None:
    """What was done to the rates since `follow_schedule`, such as a warm-up, lasts for one round."""
    for group in _with_rates(optimizer):
        if SCHEDULED in group:
            group[SCHEDULED] = (*group[SCHEDULED][:2], float(group["lr"]))


def _with_rates(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]


def prefer_changed_options(optimizer: Optimizer) -> None:
    """Have a resume restore a group's settings only if the options still give the ones it began with."""
    for group in optimizer.param_groups:
        group[CONFIGURED] = plain({key: value for key, value in group.items() if key != "params"})
    optimizer.register_load_state_dict_pre_hook(_choose_settings)
    optimizer.register_state_dict_post_hook(_without_numpy)


def _choose_settings(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    groups = saved["param_groups"] = list(saved["param_groups"])
    for place, (theirs, mine) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        if theirs.get(CONFIGURED) != mine.get(CONFIGURED):
            groups[place] = mine | {"params": theirs["params"]}


def _without_numpy(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A rate from `np.interp` would save, and then fail to load."""
    saved["param_groups"] = apply_to_collection(saved["param_groups"], np.generic, np.generic.item)
