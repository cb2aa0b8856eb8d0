"""The recipe for a run's environments."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import gymnasium as gym

from lightning_rl.envs import making
from lightning_rl.envs.adapters.envpool import make_pool
from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.making import make_native
from lightning_rl.envs.scores import mark_listed
from lightning_rl.envs.tasks import Task, TaskMix, read_tasks
from lightning_rl.envs.variants import ShowTask
from lightning_rl.errors import ConfigError, at_least, between, one_of
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces

if TYPE_CHECKING:
    from torchrl.envs import EnvBase

Vectorization = Literal["in_process", "subprocess", "native", "envpool"]


@dataclass(frozen=True)
class EnvSource:
    """How to make environments. The fields are `EnvDataModule`'s arguments of the same names."""

    env: str | making.Factory
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    vectorization: Vectorization = "in_process"
    action_repeat: int = 1
    time_limit: int | None = None
    time_limit_jitter: float = 0.0
    action_masks: bool = True
    tasks: Sequence[Any] = ()
    task_id: bool = False
    lifelong: int | None = None
    #: For evaluation: the name of the one task to play.
    only_task: str | None = None
    raw_returns: bool | None = None
    #: What the weights that will act here were trained on, if they exist already.
    like: Spaces | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        one_of(get_args(Vectorization), "data", vectorization=self.vectorization)
        at_least(1, "data", action_repeat=self.action_repeat, time_limit=self.time_limit)
        between(0, 1, "data", time_limit_jitter=self.time_limit_jitter)
        if self.time_limit_jitter and not self.time_limit:
            raise ConfigError("--data.time_limit_jitter needs a --data.time_limit.")
        at_least(1, "data", lifelong=self.lifelong)
        object.__setattr__(self, "tasks", read_tasks(self.tasks))
        if self.task_id and not self.tasks:
            raise ConfigError("--data.task_id needs --data.tasks.")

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
            build, args = functools.partial(gym.make, disable_env_checker=True), [target]
        else:
            build = target
            kwargs = {"num_envs": num_envs} | kwargs if making.accepts(target, "num_envs") else kwargs
        inner = making.construct(self.name, lambda: making.call_with_copies(build, *args, **kwargs))
        mark_listed(env := making.apply_wrappers(inner, self.wrappers), inner)
        return ShowTask(env, len(self.tasks)) if self.task_id and isinstance(env, gym.Env) else env

    def make_task(self, task: Task) -> gym.Env:
        """One environment built with a task's id and arguments. Its attributes are not yet changed."""
        kwargs, wrappers = self.env_kwargs | task.kwargs, [*self.wrappers, *task.wrappers]
        env = replace(self, env=task.env or self.env, env_kwargs=kwargs, wrappers=wrappers).make()
        if not isinstance(env, gym.Env):
            raise ConfigError(
                f"Tasks need single Gymnasium environments, and {task.env or self.name} is not one."
            )
        return env

    def open(self, num_envs: int) -> "EnvBatch | EnvBase":
        """A batch of environments. One that the user built as a batch keeps its own size."""
        return open_batch(self, num_envs)
