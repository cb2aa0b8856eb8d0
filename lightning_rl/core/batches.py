"""What passes between a datamodule and an algorithm."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_rl.functional.tensors import Observation, State, each, move


@dataclass
class Episode:
    """A finished episode. `logs` has the mean, maximum and sum of each `info["log/…"]` key."""

    env: int
    total_reward: float
    length: int
    end_reason: str
    reward_rate: float
    logs: dict[str, float]
    #: Its place among the datamodule's tasks; None if it began before any were set.
    task: int | None = None
    #: `info`'s `is_success` or `success` at its last step; None if none of its steps had either.
    success: float | None = None
    #: With several agents, an episode is a game: the mean return of each policy's agents, by its name.
    returns: dict[str, float] = field(default_factory=dict)
    #: In an evaluation of self-play: whom the game was against.
    opponent: str | None = None


@dataclass
class Rollout:
    """Fresh experience as [time, environment, ...]. `next_obs` is never an observation from a reset.

    `state` is the policy's before the first step. A row is not `valid` where a vector environment spent
    the step on a reset; such a row is marked truncated, and must not be learned from.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    next_obs: Observation
    terminated: Tensor
    truncated: Tensor
    first: Tensor
    valid: Tensor
    state: State
    episodes: list[Episode] = field(default_factory=list)
    #: The parts of the policy's state that `Policy.recorded` names, after each step.
    recorded: State = field(default_factory=dict)
    #: Each step's `Episode.task`, or −1; None until tasks are set.
    task: Tensor | None = None
    #: The actions' log probabilities under the policy that took them, if that was an older one.
    log_prob: Tensor | None = None
    #: Where each step ended, as [time, environment, 2], if the environment says; NaN where it did not.
    position: Tensor | None = None
    #: Numbers from each step's `info` that a part of the run asked for, as [time, environment, number].
    carried: Tensor | None = None
    #: Where an episode ended and the environment gave no final observation. There `next_obs` repeats `obs`.
    unseen: Tensor | None = None
    #: The means of a simulator's own log.
    reports: dict[str, float] = field(default_factory=dict)

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated

    @property
    def steps(self) -> int:
        return int(self.valid.sum())

    def to(self, device: torch.device) -> "Rollout":
        if self.reward.device == device:
            return self
        return Rollout(**move(vars(self), device))

    @staticmethod
    def chain(parts: Sequence["Rollout"]) -> "Rollout":
        """Successive rollouts of the same environments as one."""
        return replace(_join(parts, 0), state=parts[0].state)

    @staticmethod
    def beside(parts: Sequence["Rollout"]) -> "Rollout":
        """Rollouts of one length from different environments as one."""
        joined, offsets = _join(parts, 1), accumulate((part.reward.shape[1] for part in parts), initial=0)
        joined.state = each(lambda *states: torch.cat(states), *(part.state for part in parts))
        joined.episodes = [
            replace(episode, env=episode.env + offset)
            for part, offset in zip(parts, offsets, strict=False)
            for episode in part.episodes
        ]
        return joined

    def describe(self) -> dict[str, Any]:
        """As tensors and plain data, for a checkpoint."""
        return vars(self) | {"episodes": [asdict(episode) for episode in self.episodes]}

    @staticmethod
    def from_description(description: dict[str, Any]) -> "Rollout":
        description = copy.deepcopy(description)  # A checkpoint's tensors are mapped from its file.
        description["episodes"] = [Episode(**part) for part in description["episodes"]]
        return Rollout(**description)


def _join(parts: Sequence[Rollout], axis: int) -> Rollout:
    def join(values: list[Any]) -> Any:
        known = all(value is not None for value in values)
        return each(lambda *tensors: torch.cat(tensors, axis), *values) if known else None

    names = [part.name for part in fields(Rollout) if part.name not in ("state", "episodes", "reports")]
    joined = {name: join([vars(part)[name] for part in parts]) for name in names}
    if any(part.unseen is not None for part in parts):
        joined["unseen"] = join([torch.zeros_like(x.first) if x.unseen is None else x.unseen for x in parts])
    names = list(dict.fromkeys(name for part in parts for name in part.reports))
    joined["reports"] = {name: fmean(x.reports[name] for x in parts if name in x.reports) for name in names}
    return Rollout(state={}, episodes=[episode for part in parts for episode in part.episodes], **joined)


class Transitions(NamedTuple):
    """A replay batch. The target is `reward + discount · V(next_obs)`, over one step or several.

    Each has a row per transition. Observations are dicts of tensors for `Policy.encode`, and actions are
    flat, as `Spaces` describes.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Observation
    #: Importance weights, with prioritised replay.
    weight: Tensor | None = None


@dataclass(frozen=True)
class Groups:
    """Asks a data set for batches shaped [count, batch_size], each row from one episode or one task."""

    count: int
    by: Literal["episode", "task"]


@dataclass(frozen=True)
class ReplayNeeds:
    """How an off-policy algorithm wants its transitions.

    Args:
        batch_size: Transitions per update.
        gamma: The discount, which the replay puts into `Transitions.discount`.
        n_step: Rewards summed before bootstrapping.
        priority: For prioritised replay, (α, β at the start). `update` then returns each row's priority.
        buffer_size: The default of `--data.buffer_size`, if that much fits in 2 GiB.
        warmup_steps: The default of `--data.warmup_steps`.
        updates_per_step: The default of `--ratio.updates_per_step`.
    """

    batch_size: int
    gamma: float
    n_step: int = 1
    priority: tuple[float, float] | None = None
    buffer_size: int = 1_000_000
    warmup_steps: int = 100
    updates_per_step: float = 1.0
    _: KW_ONLY
    #: Replay sequences of this many steps, in place of single transitions.
    length: int | None = None
    #: The width of the `latent` that the policy records, from which a replayed sequence starts.
    latent_size: int = 0
    groups: Groups | None = None


@dataclass(frozen=True)
class Needs:
    """The data that an algorithm asks for.

    Args:
        num_envs: The default of `--data.num_envs`.
        round_steps: Steps per round over all environments together, unless `--data.rollout_steps` is given.
        replay: With it, `update` gets `Transitions`, as often as the ratio grants. Without, the `Rollout`.
        corrects_lag: An update with no replay can learn from an older policy's rollouts, so runners may
            work ahead. They send `Rollout.log_prob`, if the policy has a `log_prob`.
        learns_from: Where its data may come from.
        acts: Offline, whether the policy's actions are worth evaluating.
        rewards: Whether it reads rewards, discounts or successors, which demonstrations may lack.
    """

    num_envs: int
    round_steps: int
    replay: ReplayNeeds | None = None
    corrects_lag: bool = False
    learns_from: Literal["environment", "dataset", "either"] = "environment"
    acts: bool = True
    rewards: bool = True


NO_ROWS = np.zeros(0, np.int64)


class Drawn(NamedTuple):
    """A batch, and where it lies in the source that it came from."""

    batch: Any
    source: "BatchSource"
    rows: np.ndarray = NO_ROWS


class BatchSource(Protocol):
    def draw(self, count: int, progress: float) -> Iterator[Drawn]: ...

    def write_back(self, rows: Any, result: Any) -> None:
        """Keep what `update` returned for a batch's rows: priorities, or latent states."""
        return  # A data set keeps nothing.


class Round:
    """One Lightning batch: any fresh experience, and the right to make some updates.

    Not a dataclass, since Lightning would copy one field by field each round.
    """

    def __init__(self, rollout: Rollout | None, replay: BatchSource | None, updates: int = 0) -> None:
        #: These three are this rank's own. The rest is about all ranks together.
        self.rollout, self.replay = rollout, replay
        #: Where several policies learn, `rollout` is the first one's, and these are the others'.
        self.others: Sequence[Rollout] = ()
        self.steps, self.total_reward = 0, 0.0
        self.episodes: list[Episode] = []
        #: The steps of this round that come after the warm-up.
        self.earning_steps = 0
        #: Replay updates to make. `ReplayRatio` grants them, except in a round with no rollout.
        self.updates = updates
