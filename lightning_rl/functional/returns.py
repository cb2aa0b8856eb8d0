"""Returns and advantages. Time is the first axis; `done` is terminated or truncated."""

import torch
from torch import Tensor


def discounted_sum(values: Tensor, discounts: Tensor) -> Tensor:
    """yₜ = xₜ + cₜ yₜ₊₁, with y = 0 after the last step.

    Each pass doubles the horizon, so T steps take log T tensor operations instead of T.
    """
    total, carry, span = values.clone(), discounts.clone(), 1
    while span < len(total):
        total[:-span] += carry[:-span] * total[span:]
        carry[:-span] = carry[:-span] * carry[span:]
        span *= 2
    return total


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    lam: float,
    trace: Tensor | None = None,
) -> Tensor:
    """Aₜ = δₜ + γλ Aₜ₊₁ within an episode, δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ) (Schulman et al., arXiv 1506.02438).

    `next_value` is of the true next observation, so a time limit bootstraps and a termination does not.
    With `trace` cₜ = min(1, π/μ) for actions that μ took, Aₜ = δₜ + γλ cₜ₊₁ Aₜ₊₁, and V + cₜ Aₜ is the
    V-trace target (Espeholt et al., arXiv 1802.01561).
    """
    delta = reward + gamma * next_value * ~terminated - value
    carry = gamma * lam * ~done
    return discounted_sum(delta, carry if trace is None else carry * trace.roll(-1, 0))


def n_step_return(reward: Tensor, terminated: Tensor, length: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Σₖ γᵏ rₖ over each column's first `length` steps, and the factor of the value that follows them."""
    k = torch.arange(len(reward), device=reward.device).unsqueeze(1)
    used = k < length
    total = (gamma**k * reward * used).sum(0)
    return total, gamma**length * ~(terminated & used).any(0)


def lambda_return(reward: Tensor, discount: Tensor, next_value: Tensor, lam: float | Tensor) -> Tensor:
    """Rₜ = rₜ + cₜ ((1 − λₜ) V(sₜ₊₁) + λₜ Rₜ₊₁), where the last step bootstraps from its next value alone.

    rₜ and cₜ belong to the step from sₜ to sₜ₊₁; λₜ = 0 stops a return at a time limit.
    """
    carry = discount * lam
    own = reward + (discount - carry) * next_value
    returns = [next_value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(own[t] + carry[t] * returns[-1])
    return torch.stack(returns[:0:-1])
