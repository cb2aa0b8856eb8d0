"""The policies of all agents as one, which a collector plays in a `JointEnv`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.core.streams import as_streams, by_seat, seen_by
from lightning_rl.envs.agents.options import OPPONENT
from lightning_rl.envs.agents.seating import ACTS, FIRST, STATUS, Seating, Side, spans
from lightning_rl.envs.reading import forbidden
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.functional.tensors import Observation, State, each, merge_steps, rows
from lightning_rl.networks.actions import ActionMap
from lightning_rl.networks.encoders import NoEncoder
from lightning_rl.policies.opponents import Opponents, act_in_rows, prefixed, within
from lightning_rl.spaces import MASK, Layout, Spaces


class _JointActions(ActionMap):
    """A joint flat action holds each seat's own, side by side."""

    def __init__(self, seating: Seating, players: Mapping[str, Policy]) -> None:
        nn.ModuleList.__init__(self, [players[side.name].action_map for side in seating.sides])
        self._sizes = {side.name: (side.size, side.own.action_size) for side in seating.sides}
        self._columns = spans({name: seats * width for name, (seats, width) in self._sizes.items()})

    def of(self, name: str, flat: Tensor) -> Tensor:
        """A side's flat actions, with an axis for its seats."""
        return flat[..., self._columns[name]].unflatten(-1, self._sizes[name])

    def forward(self, flat: Tensor) -> list[Tensor]:
        return [
            leaf.unflatten(0, (len(flat), -1))
            for name, own in zip(self._sizes, self, strict=True)
            for leaf in own(self.of(name, flat).flatten(0, 1).to(next(own.buffers()).device))
        ]


class Team(Policy):
    """Asks each side's policy about the seats that act. A seat that waits repeats its last action.

    For each side, its state holds that `action`, and the policy's own state `now` and `before` that action.
    """

    action_map: _JointActions
    compiles = False  # Which seats act, and who plays them, changes from step to step.

    def __init__(self, seating: Seating, players: Mapping[str, Policy]) -> None:
        observation, action = map(Layout, seating.joint_spaces())
        super().__init__(Spaces(observation, action), default_encoder=(NoEncoder, {}))
        for side in seating.sides:
            mine, theirs = ([x.path for x in s.action.leaves] for s in (players[side.name].spaces, side.own))
            if mine != theirs:
                raise ConfigError(
                    f"The policy {side.name} has the parts of {side.own.action.space} in another order."
                )
        self.seating, self.players = seating, nn.ModuleList(players[side.name] for side in seating.sides)
        self.action_map = _JointActions(seating, players)
        self._anchor = torch.zeros(0, device=players[seating.learners[0].name].device)
        self.recorded = tuple(
            f"{side.name}/now/{name}" for side in seating.learners for name in players[side.name].recorded
        )

    def _each(self) -> Iterator[tuple[Side, Policy]]:
        return zip(self.seating.sides, cast(Any, self.players), strict=True)

    @property
    def opponents(self) -> Opponents | None:
        return next((cast(Opponents, player) for side, player in self._each() if side.name == OPPONENT), None)

    def copy_for(self, spaces: Spaces, where: str) -> "Team":
        if spaces.fields != self.spaces.fields:
            raise ConfigError(f"{where} has other agents or spaces each time that it is made.")
        return copy.deepcopy(self).eval()

    def initial_state(self, batch: int) -> State:
        state: State = {}
        for side, player in self._each():
            now = player.initial_state(count := batch * side.size)
            own = prefixed(now, "now/") | {"action": torch.zeros(count, side.own.action_size)}
            own |= prefixed(now, "before/") if side.role == "learner" else {}
            state |= prefixed(_by_game(own, batch), f"{side.name}/")
        return each(lambda part: part.to(self.device), state)

    def act(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool = False, random: bool = False
    ) -> tuple[Tensor, State]:
        for side, player in self._each():
            status = obs[STATUS][:, self.seating.seats[side.name]].flatten(0, 1) > 0
            if not (acts := status[:, ACTS]).any():
                continue
            seen, own = merge_steps((seen_by(side, self.seating, obs), within(state, f"{side.name}/")))
            how, now = (deterministic, random and side.role == "learner"), within(own, "now/")
            action, after = act_in_rows(player, acts, seen, now, status[:, FIRST], own["action"], *how)
            _check_masks(side, seen, action, acts)
            changed = prefixed(after, "now/") | {"action": action}
            for name, before in within(own, "before/").items():
                changed[f"before/{name}"] = torch.where(rows(acts, before), now[name], before)
            state = state | prefixed(_by_game(changed, len(first)), f"{side.name}/")
        return torch.cat([state[f"{side.name}/action"].flatten(1) for side in self.seating.sides], 1), state

    def rollout_of(
        self, side: Side, joint: Rollout, length: Callable[[int], int], open_gaps: bool = False
    ) -> Rollout:
        """A learning side's own steps, as `as_streams` describes."""
        seats, own = self.seating.seats[side.name], merge_steps(within(joint.state, f"{side.name}/"))
        # The first move to be closed may have been made in the rollout before.
        acts = joint.obs[STATUS][0, :, seats, ACTS].flatten() > 0
        state = each(
            lambda x, y: torch.where(rows(acts, x), x, y), within(own, "now/"), within(own, "before/")
        )
        steps = replace(
            by_seat(joint, side, self.seating, self.action_map.of(side.name, joint.action)),
            state=state,
            recorded=each(lambda part: part.flatten(1, 2), within(joint.recorded, f"{side.name}/now/")),
            log_prob=None if joint.log_prob is None else joint.log_prob[:, :, seats].flatten(1, 2),
        )
        return as_streams(steps, length if self.seating.turn_based else None, open_gaps)

    def log_prob(self, joint: Rollout) -> Tensor:
        """For runners that work ahead: as [row, game, seat], in the rows that `rollout_of` gives."""
        found = torch.zeros(*joint.reward.shape, self.seating.size)
        for side, player in self._each():
            if side.role == "learner":
                own = cast(Any, player).log_prob(self.rollout_of(side, joint, lambda _: len(found)))
                found[:, :, self.seating.seats[side.name]] = own.unflatten(1, (-1, side.size))
        return found


def _by_game(state: State, games: int) -> State:
    return each(lambda part: part.unflatten(0, (games, -1)), state)


def _check_masks(side: Side, seen: Observation, action: Tensor, acts: Tensor) -> None:
    if side.own.masked:
        mask, chosen, acting = (part.numpy(force=True) for part in (seen[MASK], action, acts))
        if forbidden(side.own, mask[acting], chosen[acting]).any():
            raise TrainingError(f"the policy {side.name} chose an action that the mask forbids")
