"""`summary.json`: how a run ended."""

import math
from typing import TYPE_CHECKING, Any

from lightning_rl.version import FORMAT_VERSION

if TYPE_CHECKING:
    from lightning_rl.core.clock import Clock


def summarize_run(
    clock: "Clock", status: str, best: dict[str, Any] | None, run_id: str | None
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "step": clock.step,
        "env_steps": clock.env_steps,
        "updates": clock.updates,
        "solved_at_step": clock.solved_at_step,
        "wall_seconds": round(clock.seconds, 3),
        "best": best if best and math.isfinite(best["score"]) else None,
        "mlflow_run_id": run_id,
        "metrics": {name: value for name, value in sorted(clock.latest.items()) if math.isfinite(value)},
    }
