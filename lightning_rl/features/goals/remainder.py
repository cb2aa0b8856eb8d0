"""What a step paid beyond `compute_reward`, such as a crash's penalty, and whether that ignores the goal."""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import ConfigError, notices

#: Goals are stored in float32, which can put a rare step on the other side of a threshold.
MISMATCHES_ALLOWED, MISMATCH_SHARE = 2, 1e-3
#: A remainder is taken to follow the computed reward at this correlation, over at least this many steps.
FOLLOWS, MIN_STEPS = 0.9999, 16


def remainder(paid: Tensor, computed: Tensor, clip: float | None) -> Tensor:
    """0 where the two agree but for rounding, or for the clipping that `paid` has had."""
    expected = computed.clamp(-clip, clip) if clip else computed
    return (paid - computed).where(~torch.isclose(expected, paid, rtol=1e-3, atol=1e-4), 0)


class RemainderCheck:
    """Refuses a remainder that cannot be carried over to another goal: the agent would learn from it.

    `suspect` names a part of the run that would make any remainder depend on the goal.
    """

    def __init__(self, clip: float | None, suspect: str | None) -> None:
        self.clip, self.suspect = clip, suspect
        self._mismatches = self._clipped = 0
        self._told = False
        #: Sums of the products of 1, the computed reward and the remainder.
        self._moments = np.zeros((3, 3))

    def see(self, paid: Tensor, computed: Tensor) -> None:
        rest = remainder(paid, computed, self.clip)
        columns = torch.stack([torch.ones_like(rest), computed, rest]).double().numpy(force=True)
        self._moments += columns @ columns.T
        if not (differs := rest != 0).any():
            return
        self._mismatches += int(differs.sum())
        self._clipped += int((differs & (paid.abs() >= self.clip)).sum()) if self.clip else 0
        allowed = MISMATCHES_ALLOWED + MISMATCH_SHARE * self._moments[0, 0]
        if self._mismatches <= allowed:
            return
        example = f"it gave {computed[differs][0]:g} for a step that paid {paid[differs][0]:g}"
        if reason := self._fault(allowed):
            raise ConfigError(
                "--goals.relabel needs what a step pays beyond compute_reward to be the same for every goal, "
                f"but {example}, and {reason}."
            )
        if not self._told:
            self._told = True
            notices.warning(
                f"Steps pay more or less than compute_reward says: {example}. A relabelled step keeps the "
                "difference, which is right if that does not depend on the goal."
            )

    def _fault(self, allowed: float) -> str | None:
        if self.suspect:
            return f"{self.suspect} may change the goals or their reward"
        if self._clipped > allowed:
            return "--data.reward_clip has cut off the difference"
        steps, means = self._moments[0, 0], self._moments[0, 1:] / self._moments[0, 0]
        covariance = self._moments[1:, 1:] / steps - np.outer(means, means)
        spread = np.diag(covariance)
        varies = (spread > 1e-8 * (means**2 + 1)).all()
        if steps >= MIN_STEPS and varies and covariance[0, 1] ** 2 > FOLLOWS**2 * spread.prod():
            return "the difference follows the goal's own reward. Move it into compute_reward"
        return None
