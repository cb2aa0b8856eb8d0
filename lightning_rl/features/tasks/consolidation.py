"""Penalties that hold a policy near the weights with which it solved earlier tasks."""

from collections.abc import Sequence
from typing import Literal, Protocol, cast, runtime_checkable

import torch
from torch import Tensor, nn

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.extension import Extension
from lightning_rl.core.policy import Policy
from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.tensors import Observation

Kind = Literal["ewc", "dm"]
#: Bounds the memory of per-state gradients: states at once times weights.
VALUES_AT_ONCE = 2**23


@runtime_checkable
class GivesProbabilities(Protocol):
    def action_distribution(self, obs: Observation) -> MixedDistribution: ...


class _LogProb(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Observation, action: Tensor) -> Tensor:
        one = {name: part.unsqueeze(0) for name, part in obs.items()}
        return (
            cast(GivesProbabilities, self.policy).action_distribution(one).log_prob(action.unsqueeze(0)).sum()
        )


def reference_actions(policy: Policy, obs: Observation) -> Tensor:
    """Greedy choices, and sampled numbers: at a Gaussian's mean, the gradient in the mean is 0."""
    with torch.no_grad():
        distribution = cast(GivesProbabilities, policy).action_distribution(obs)
        count = policy.spaces.continuous
        return torch.cat([distribution.sample()[:, :count], distribution.sample(True)[:, count:]], -1)


def importances(kind: Kind, policy: Policy, obs: Observation, action: Tensor) -> Tensor:
    """One per weight: the mean over states of (∇ log π(a|s))² for EWC, and of |∇ π(a|s)| for DM."""
    module = _LogProb(policy)
    params = {name: param.detach() for name, param in module.named_parameters()}
    per_state = torch.vmap(
        torch.func.grad_and_value(lambda params, *args: torch.func.functional_call(module, params, args)),
        (None, 0, 0),
    )
    total = torch.cat([torch.zeros_like(param).flatten() for param in params.values()])
    size = max(VALUES_AT_ONCE // len(total), 1)
    for start in range(0, len(action), size):
        rows = slice(start, start + size)
        grads, log_prob = per_state(params, {name: part[rows] for name, part in obs.items()}, action[rows])
        flat = torch.cat([grad.reshape(len(log_prob), -1) for grad in grads.values()], 1)
        total += flat.square().sum(0) if kind == "ewc" else log_prob.exp() @ flat.abs()
    return total / len(action)


class Consolidation(Extension):
    """λ Σₖ Σᵢ Fᵏᵢ (θᵢ − θᵏᵢ)² for EWC (Kirkpatrick et al., arXiv 1612.00796), and λ Σₖ Σᵢ Gᵏᵢ |θᵢ − θᵏᵢ| for
    direct minimisation (Gaurav, University of Waterloo, 2020). θ is the policy's weights, never the critic's.
    """

    anchors: Tensor
    importance: Tensor

    def __init__(self, kind: Kind, strength: float, tasks: int) -> None:
        super().__init__()
        self.name = kind
        self.kind, self.strength, self.tasks = kind, strength, tasks

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        if not isinstance(algorithm.policy, GivesProbabilities):
            return "it needs a policy that gives each action a probability. Use PPO, PolicyGradient or SAC."
        if algorithm.policy.options.get("memory_size"):
            return "it weighs single states, so leave out --model.recurrent."
        return None

    def build(self, algorithm: Algorithm) -> None:
        self._columns, size = {}, 0
        for param in algorithm.policy.parameters():
            self._columns[param] = slice(size, size := size + param.numel())
        # A row per task from the start, so a compiled update keeps its shapes. `TaskSequence` saves them.
        for name in ("anchors", "importance"):
            self.register_buffer(name, torch.zeros(self.tasks, size), persistent=False)

    def consolidate(self, algorithm: Algorithm, task: int, obs: Observation) -> None:
        """Keep the present weights for a task, with their importance in a batch of its stacked states."""
        policy = algorithm.policy
        found = importances(self.kind, policy, obs, reference_actions(policy, obs))
        self.importance[task] = algorithm.clock.ranks.mean(found)
        self.anchors[task] = torch.cat([param.detach().flatten() for param in policy.parameters()])

    def penalty(self, params: Sequence[Tensor]) -> Tensor | None:
        terms = []
        for param in params:
            if (columns := self._columns.get(param)) is not None:  # type: ignore[call-overload]
                moved = param.flatten() - self.anchors[:, columns]
                distance = moved.square() if self.kind == "ewc" else moved.abs()
                terms.append((self.importance[:, columns] * distance).sum())
        return self.strength * torch.stack(terms).sum() if terms else None
