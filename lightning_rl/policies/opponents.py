"""Several policies, one of which is drawn for each episode."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_rl.core.policy import Policy
from lightning_rl.functional.tensors import Observation, State, each, move
from lightning_rl.networks.encoders import NoEncoder
from lightning_rl.spaces import Spaces


def prefixed(state: State, prefix: str) -> State:
    return {prefix + name: part for name, part in state.items()}


def within(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): part for name, part in state.items() if name.startswith(prefix)}


def act_in_rows(
    policy: Policy, chosen: Tensor, obs: Observation, state: State, first: Tensor, action: Tensor, *how: bool
) -> tuple[Tensor, State]:
    """`action` and `state`, with the policy's in the chosen rows. It may be on another device."""
    index = chosen.nonzero()[:, 0]
    inputs = each(lambda part: part.index_select(0, index).to(policy.device), (obs, state, first))
    new = move(policy.act(*inputs, *how), first.device)
    return each(lambda old, part: old.index_copy(0, index, part.to(old.dtype)), (action, state), new)


class Opponents(Policy):
    """The members always act as in training, so that games against them differ."""

    chances: Tensor

    def __init__(self, spaces: Spaces, members: Mapping[str, Policy]) -> None:
        super().__init__(spaces, default_encoder=(NoEncoder, {}))
        self.names, self.members = list(members), nn.ModuleList(members.values())
        self.register_buffer("chances", torch.ones(len(members)), persistent=False)

    def each_alone(self) -> Iterator[str]:
        """For the members that have a chance: give each all of it in turn, and yield its name."""
        usual = self.chances.clone()
        try:
            for place in usual.nonzero()[:, 0].tolist():
                self.chances.zero_()[place] = 1
                yield self.names[place]
        finally:
            self.chances.copy_(usual)

    def initial_state(self, batch: int) -> State:
        state = {"member": torch.zeros(batch, dtype=torch.int64)}
        for place, member in enumerate(cast(Any, self.members)):
            state |= prefixed(member.initial_state(batch), f"{place}/")
        return state

    def act(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool = False, random: bool = False
    ) -> tuple[Tensor, State]:
        drawn = torch.multinomial(self.chances, len(first), replacement=True)
        state = state | {"member": (member := torch.where(first, drawn, state["member"]))}
        action = torch.zeros(len(first), self.spaces.action_size)
        for place in member.unique().tolist():
            policy, own = cast(Policy, self.members[place]), within(state, f"{place}/")
            action, own = act_in_rows(policy, member == place, obs, own, first, action)
            state |= prefixed(own, f"{place}/")
        return action, state
