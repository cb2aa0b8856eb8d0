"""The policy of CrossQ."""

from collections.abc import Sequence
from typing import Any

from lightning_rl.networks.batch_normed import RenormalizedMLP
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.spaces import Spaces


class RenormalizedPolicy(SquashedGaussianPolicy):
    """SAC's policy with batch renormalisation, which acts by its running statistics."""

    refusal = staticmethod(squashing_refusal)
    head: Any

    def __init__(
        self, spaces: Spaces, hidden: Sequence[int], activation: str, renormalize_after: int, **options: Any
    ) -> None:
        super().__init__(spaces, (), activation, **options)
        self.options |= {"hidden": hidden, "renormalize_after": renormalize_after}
        self.head = RenormalizedMLP([self.features, *hidden, 2 * self.size], activation, renormalize_after)
