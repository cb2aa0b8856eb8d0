"""Learning rates under a schedule, and under the user's own changes."""

from typing import Any

from torch.optim import Optimizer

from lightning_rl.functional.schedules import Schedule, anneal

#: Our entry in a parameter group, where it is checkpointed with it.
SCHEDULED = "scheduled"


def follow_schedule(optimizer: Optimizer, schedule: Schedule, progress: float, final: float = 0.0) -> None:
    """Scale each group's own rate, down to the share `final`. One that was set since the last call falls on
    from that value.
    """
    share = anneal(schedule, progress, 1.0, final)
    for group in _with_rates(optimizer):
        full, last_share, last = group.get(SCHEDULED, (None, 1.0, None))
        if (rate := float(group["lr"])) != last:
            full = rate / (last_share or 1.0)
        if (wanted := anneal(schedule, progress, full, final * full)) != rate:
            group["lr"] = wanted
        group[SCHEDULED] = (full, share, wanted)


def settle_rates(optimizer: Optimizer) -> None:
    """What was done to the rates since `follow_schedule`, such as a warm-up, lasts for one round."""
    for group in _with_rates(optimizer):
        if SCHEDULED in group:
            group[SCHEDULED] = (*group[SCHEDULED][:2], float(group["lr"]))


def _with_rates(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]
