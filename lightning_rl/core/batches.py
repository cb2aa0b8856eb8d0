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
    """A finished episode.

    Attributes:
        env: The index of the copy of the environment that played it.
        total_reward: Its undiscounted return.
        length: Its number of steps.
        end_reason: Why it ended: `terminated`, `time_limit`, `cut` by an evaluation's step limit, or the
            environment's own `info["end_reason"]`.
        reward_rate: The fraction of its steps at which the reward changed by 0.01 or more.
        logs: The mean, maximum and sum of each `info["log/NAME"]`, as `NAME_mean`, `NAME_max` and `NAME_sum`.
        task: The index of its task in the datamodule's list; None if it began before any tasks were set.
        success: The `is_success` or `success` in `info` at its last step; None if no step had either.
        returns: With several agents, the mean return of each policy's agents, by the policy's name.
        opponent: In an evaluation of self-play, the name of the opponent; otherwise None.
    """

    env: int
    total_reward: float
    length: int
    end_reason: str
    reward_rate: float
    logs: dict[str, float]
    task: int | None = None
    success: float | None = None
    returns: dict[str, float] = field(default_factory=dict)
    opponent: str | None = None


@dataclass
class Rollout:
    """Freshly collected experience, as tensors of shape [time, environment, ...].

    Attributes:
        obs: The observations, as a dict with a tensor for each part.
        action: The actions, in the flat form that `Spaces` describes.
        reward: The rewards.
        next_obs: The observation that each step led to. It is never one from a reset.
        terminated: True where the step ended its episode in a terminal state.
        truncated: True where the episode was cut off, as by a time limit.
        first: True at the first step of an episode.
        valid: False where a vector environment spent the step on a reset. Such a row is marked truncated, and
            must not be learned from.
        state: The policy's state before the first step.
        episodes: An `Episode` for each episode that ended in this rollout.
        recorded: The parts of the policy's state that `Policy.recorded` names, after each step.
        task: The index of each step's task, or −1 if it has none; None until tasks are set.
        log_prob: The actions' log probabilities under the policy that took them, if that was an older one;
            otherwise None.
        position: Where each step ended, as [time, environment, 2], if the environment reports positions; NaN
            where it did not.
        carried: Numbers from each step's `info` that a part of the run asked for, as [time, environment,
            number]; otherwise None.
        unseen: True where an episode ended and the environment gave no final observation, so that `next_obs`
            repeats `obs`. It may be None if there is no such step.
        reports: The means of the numbers in a batched simulator's own log, by name.
        done: True where the step is terminated or truncated.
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
    recorded: State = field(default_factory=dict)
    task: Tensor | None = None
    log_prob: Tensor | None = None
    position: Tensor | None = None
    carried: Tensor | None = None
    unseen: Tensor | None = None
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
    """A batch from a replay buffer or data set, with a row for each transition.

    The TD target is `reward + discount · V(next_obs)`, whether a transition spans one step or several.

    Args:
        obs: The observations, as a dict of tensors for `Policy.encode`.
        action: The actions, in the flat form that `Spaces` describes.
        reward: The discounted sum of the rewards over the transition's steps.
        discount: The factor for the value of `next_obs`: γ to the power of the number of steps, or 0 after a
            termination.
        next_obs: The observations to bootstrap from.
        weight: The importance weights of prioritised replay. Default: all rows count equally.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Observation
    weight: Tensor | None = None


@dataclass(frozen=True)
class Groups:
    """Asks a data set for batches shaped [count, batch_size], each row from one episode or one task."""

    count: int
    by: Literal["episode", "task"]


@dataclass(frozen=True)
class ReplayNeeds:
    """Describes the replay buffer that an off-policy algorithm needs.

    Args:
        batch_size: The number of transitions in each update.
        gamma: The discount factor γ, from which the replay buffer computes `Transitions.discount`.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        priority: For prioritised replay, the exponent α and the initial exponent β. `update` must then return
            each row's new priority. Default: uniform replay.
        buffer_size: The default of --data.buffer_size, if that many steps fit in 2 GiB.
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
    """Describes the data that an algorithm learns from.

    Args:
        num_envs: The default of `--data.num_envs`.
        round_steps: The number of steps in a round, over all copies of the environment together, unless
            --data.rollout_steps is given.
        replay: A `ReplayNeeds`. With it, `update` gets `Transitions`, as often as the replay ratio allows.
            Default: no replay buffer, and `update` gets each `Rollout`.
        corrects_lag: Whether an algorithm with no replay buffer can learn from an older policy's rollouts, so
            that runners may work ahead. They send `Rollout.log_prob` if the policy has a `log_prob` method.
        learns_from: Where the algorithm's data may come from.
        acts: Whether the policy is worth evaluating in an environment, when it learns from a data set.
        rewards: Whether the algorithm reads rewards, discounts or next observations, which a file of
            demonstrations may lack.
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
    """The batch that Lightning's hooks and callbacks get: the fresh experience and the updates of one round.

    Attributes:
        rollout: The `Rollout` that this rank collected; None in a round that only learns from a data set.
        steps: The number of environment steps in the round, over all ranks.
        episodes: An `Episode` for each episode that ended in the round, over all ranks.
        updates: The number of updates to make from the replay buffer or data set.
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
