"""The recipe for a run's environments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import gymnasium as gym

from lightning_rl.config.schema import (
    Count,
    Finite,
    Positive,
    Proportion,
    Repeats,
    Requires,
    check_options,
    options_of,
)
from lightning_rl.envs import making
from lightning_rl.envs.adapters.envpool import make_pool
from lightning_rl.envs.agents.games import is_pettingzoo, open_game
from lightning_rl.envs.agents.joint import JointEnv
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.agents.seating import seat
from lightning_rl.envs.making import make_native
from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.envs.scores import mark_listed
from lightning_rl.envs.tasks import Task, TaskMix, read_tasks
from lightning_rl.envs.variants import ShowTask
from lightning_rl.errors import ConfigError, one_agent_only
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.bounds import narrowed

Vectorization = Literal["in_process", "subprocess", "native", "envpool"]
Autoreset = Literal["same_step", "next_step", "disabled"]


@dataclass(frozen=True)
class EnvSource:
    """How to make environments. The fields are `EnvDataModule`'s arguments of the same names."""

    env: str | making.Factory
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    vectorization: Vectorization = "in_process"
    action_repeat: Repeats = 1
    time_limit: Count | None = None
    time_limit_jitter: Annotated[Proportion, Requires("time_limit")] = 0.0
    action_masks: bool = True
    tasks: Sequence[Any] = ()
    task_id: Annotated[bool, Requires("tasks")] = False
    lifelong: Count | None = None
    #: For evaluation: the name of the one task to play.
    only_task: str | None = None
    raw_returns: bool | None = None
    info_keys: str | Sequence[str] = ()
    action_bounds: Positive | tuple[Finite, Finite] | None = None
    autoreset: Autoreset | None = None
    random_ages: bool = False
    agents: Agents = field(default_factory=Agents)
    #: What the weights that will act here were trained on, if they exist already.
    like: Spaces | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_options(EnvSource, "data", vars(self))
        object.__setattr__(self, "tasks", read_tasks(self.tasks))
        if isinstance(self.info_keys, str):
            object.__setattr__(self, "info_keys", (self.info_keys,))
        if isinstance(bounds := self.action_bounds, Sequence) and not (
            len(bounds) == 2 and bounds[0] < bounds[1]
        ):
            raise ConfigError(f"--data.action_bounds must be X for ±X, or [low, high], but is {bounds}.")

    def bounded(self, action: gym.Space) -> gym.Space:
        """An action space within `action_bounds`."""
        if (bounds := self.action_bounds) is None:
            return action
        return narrowed(action, *(bounds if isinstance(bounds, Sequence) else (-bounds, bounds)))

    def each_task(self) -> list[TaskMix | None]:
        """For every task, the mix that has only it; or just None."""
        places, names = range(len(self.tasks)), [task.name for task in self.tasks]
        if self.only_task not in (None, *names):
            raise ConfigError(
                f"There is no task {self.only_task}. The run has: {', '.join(names) or 'none'}."
            )
        return [
            TaskMix(self.tasks, [float(other == place) for other in places])
            for place in places
            if self.only_task in (None, names[place])
        ] or [None]

    @property
    def name(self) -> str:
        return plain(self.env)

    def rendering(self, mode: str) -> "EnvSource":
        """This recipe, for single environments in this process that render."""
        return replace(self, env_kwargs=self.env_kwargs | {"render_mode": mode}, vectorization="in_process")

    def make(self, num_envs: int = 1) -> Any:
        """One wrapped environment; or a batch of `num_envs`, from a factory that takes that argument."""
        # EnvPool has ids of its own, such as DeepMind Control's.
        target = self.env if self.vectorization == "envpool" else making.resolve(self.env)
        kwargs, args = dict(self.env_kwargs), list[Any]()
        build: Callable[..., Any]
        if self.vectorization in ("native", "envpool"):
            if not isinstance(target, str):
                raise ConfigError(f"--data.vectorization {self.vectorization} needs a registered id.")
            build, args = make_pool if self.vectorization == "envpool" else make_native, [target, num_envs]
        elif isinstance(target, str):
            if self.time_limit or self.lifelong:
                kwargs["max_episode_steps"] = -1  # Ours replaces the registered limit.
            if making.is_batched_id(target):
                kwargs = {"num_envs": num_envs} | kwargs
            build, args = functools.partial(gym.make, disable_env_checker=True), [target]
        else:
            build = target
            kwargs = {"num_envs": num_envs} | kwargs if making.accepts(target, "num_envs") else kwargs
        inner = making.construct(self.name, lambda: making.call_with_copies(build, *args, **kwargs))
        mark_listed(env := making.apply_wrappers(inner, self.wrappers), inner)
        if is_pettingzoo(env):
            return making.construct(self.name, lambda: self._as_one(env))
        if changed := self.agents.changed():
            raise ConfigError(
                f"--agents.{changed[0]} needs a PettingZoo environment, and {self.name} is not one."
            )
        return ShowTask(env, len(self.tasks)) if self.task_id and isinstance(env, gym.Env) else env

    def _as_one(self, env: Any) -> JointEnv:
        refused = {"tasks": self.tasks, "lifelong": self.lifelong, "raw_returns": self.raw_returns}
        refused["action_repeat"] = self.action_repeat > 1
        if option := next(filter(refused.get, refused), None):
            raise one_agent_only(f"--data.{option}")
        try:
            game = open_game(env, self.agents.central_critic)
        except EnvironmentFault as error:
            raise ConfigError(f"Cannot make {self.name}: {error}.") from error
        seating = seat(game, self.agents, self.action_masks, self.bounded)
        if self.action_bounds is not None and not any(side.own.continuous for side in seating.sides):
            raise ConfigError("--data.action_bounds needs continuous actions, and no agent has any.")
        return JointEnv(game, seating, tuple(self.info_keys))

    def make_task(self, task: Task) -> gym.Env:
        """One environment built with a task's id and arguments. Its attributes are not yet changed."""
        kwargs, wrappers = self.env_kwargs | task.kwargs, [*self.wrappers, *task.wrappers]
        env = replace(self, env=task.env or self.env, env_kwargs=kwargs, wrappers=wrappers).make()
        if not isinstance(env, gym.Env):
            raise ConfigError(
                f"Tasks need single Gymnasium environments, and {task.env or self.name} is not one."
            )
        return env

    def for_evaluation(self, trained_on: Spaces) -> "EnvSource":
        masks = self.action_masks or trained_on.masked
        return replace(self, time_limit_jitter=0.0, lifelong=None, action_masks=masks, like=trained_on)

    @staticmethod
    def from_options(given: Mapping[str, Any]) -> "EnvSource":
        """From a datamodule's arguments, among which these are."""
        return EnvSource(
            **{name: given[name] for name in options_of(EnvSource) if given.get(name) is not None}
        )


#: The options of `fit` that shape an environment in evaluation too.
ENV_OPTIONS = [
    x
    for x in options_of(EnvSource)
    if x not in ("time_limit_jitter", "lifelong", "only_task", "random_ages", "agents", "like")
]
