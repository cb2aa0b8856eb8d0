"""The one contract between environments and the collector: `reset` and `step` on a batch, in tensors."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Spaces

if TYPE_CHECKING:  # An environment's own process imports this, and needs no torch.
    import torch
    from torch import Tensor

    from lightning_rl.envs.agents.seating import Seating

Array = TypeVar("Array")


class Step(NamedTuple, Generic[Array]):
    """One step of every row. The caller may keep its arrays, but not change them."""

    #: The true successor, also where an episode ended, unless that is `unseen`.
    next_obs: dict[str, Array]
    reward: Array
    terminated: Array
    truncated: Array
    #: False for a row that spent the step on a reset, and so did not use its action. It is `truncated`.
    valid: Array
    #: What to act on next, and where that begins an episode.
    obs: dict[str, Array]
    first: Array
    #: The `log/…` values, NaN where a row gave none; and the rows' own end reasons.
    logs: dict[str, Array]
    reasons: dict[int, str]
    #: Where an episode ended and the environment kept its final observation to itself.
    unseen: Array | None = None
    #: A simulator's own log, about the whole batch.
    reports: Mapping[str, Array | float] = {}


class Restored(NamedTuple):
    obs: dict[str, "Tensor"]
    first: "Tensor"
    #: The rows that could not go on, and began a new episode.
    lost: list[int]


class EnvBatch(abc.ABC):
    """Rows that each follow a stream of episodes, and reset themselves. A row is a copy of an environment.

    Observations are by the names of `spaces.fields`, and an action is a tensor for each leaf of its space.
    Whatever goes wrong inside is raised as an `EnvironmentFault`.
    """

    spaces: Spaces
    num_envs: int
    #: Where its tensors are, and so where rollouts are put together.
    device: "torch.device | str" = "cpu"
    #: Whether its values must stay on that device. They are then checked and counted once per rollout.
    resident = False
    #: Whether `reset` begins new episodes. Some simulators can only go on.
    resets = True
    #: After `reset` or `stagger`: the rows whose episodes are under way already, and so are not counted.
    midway: "Tensor | None" = None
    #: Whether every step is `valid`, so that a round's steps are known beforehand.
    always_valid = True
    takes_tasks = False
    #: Why a resumed run begins new episodes, if it must.
    not_restorable: str | None = None
    #: A mask that the environment has, and that this adapter cannot reach; and what to do about it.
    unread_mask: str | None = None
    frames_per_second: float = 30
    #: Where each row is a game of several agents: how they lie in the spaces.
    seating: "Seating | None" = None
    _seed = 0

    @abc.abstractmethod
    def reset(self, seed: int) -> dict[str, "Tensor"]: ...

    @abc.abstractmethod
    def step(self, action: Sequence["Tensor"]) -> Step["Tensor"]: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def assign(self, tasks: TaskMix) -> None:
        """With `takes_tasks`: have each row draw from these, from its next reset on."""
        raise NotImplementedError

    def stagger(self, seed: int) -> None:  # noqa: B027
        """For training, after `reset`: under `--data.random_ages`, age each row's episode at random."""

    def render(self) -> Any:
        """The first row's picture."""
        raise ConfigError("Only Gymnasium environments can be rendered.")

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        import torch

        obs, count = self.reset(derive_seed(state["seed"])), self.num_envs
        return Restored(obs, torch.ones(count, dtype=torch.bool, device=self.device), list(range(count)))
