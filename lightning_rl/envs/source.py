"""The recipe for a run's environments."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from lightning_rl.envs import making
from lightning_rl.envs.adapter import Adapter
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.copies import LocalCopies, SubprocessCopies
from lightning_rl.envs.lifelong import Stream
from lightning_rl.envs.pool import EnvPoolVector
from lightning_rl.envs.reading import find_spaces, mask_method
from lightning_rl.envs.tasks import Task, TaskMix, read_tasks
from lightning_rl.envs.variants import ShowTask
from lightning_rl.envs.workers import start_workers
from lightning_rl.errors import ConfigError, at_least, between, one_of
from lightning_rl.imports import plain
from lightning_rl.spaces import MASK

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
        kwargs = dict(self.env_kwargs)
        build: Callable[..., Any]
        if self.vectorization in ("native", "envpool"):
            if not isinstance(target, str):
                raise ConfigError(f"--data.vectorization {self.vectorization} needs a registered id.")
            if self.vectorization == "envpool":
                build = functools.partial(EnvPoolVector, target, num_envs)
            elif gym.spec(target).vector_entry_point is None:
                raise ConfigError(f"{target} has no native vector form. Use --data.vectorization in_process.")
            else:
                build = functools.partial(gym.make_vec, target, num_envs, "vector_entry_point")
        elif isinstance(target, str):
            if self.time_limit or self.lifelong:
                kwargs["max_episode_steps"] = -1  # Ours replaces the registered limit.
            build = functools.partial(gym.make, target, disable_env_checker=True)
        else:
            build = (
                functools.partial(target, num_envs=num_envs) if making.accepts(target, "num_envs") else target
            )
        env = making.apply_wrappers(making.construct(self.name, lambda: build(**kwargs)), self.wrappers)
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
        env = self.make(num_envs)
        making.warn_of_running_statistics(env)
        if isinstance(env, gym.Env):
            return self._copies(env, [self.make] * num_envs, self.vectorization == "subprocess")
        if self.tasks or self.lifelong:
            env.close()
            raise self._not_single("tasks" if self.tasks else "lifelong")
        if type(env) in (SyncVectorEnv, AsyncVectorEnv):
            # Rebuilt from its parts, which makes it restorable and safe from reused arrays.
            env.close()
            return self._copies(env.env_fns[0](), env.env_fns, isinstance(env, AsyncVectorEnv))
        # Not at the top: worker processes import this module, and need no torch.
        from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

        if not isinstance(env, VectorEnv | EnvBase):
            raise ConfigError(
                f"{self.name} made a {type(env).__name__}, not a Gymnasium or TorchRL environment."
            )
        if self.action_repeat > 1 or self.time_limit:
            raise self._not_single("time_limit" if self.time_limit else "action_repeat")
        if isinstance(env, EnvBase):
            if env.batch_size:
                return env
            env.close()
            batch = (ParallelEnv if self.vectorization == "subprocess" else SerialEnv)(num_envs, self.make)
            batch.start()  # Until then it counts as closed, and closing it raises.
            return batch
        _, info = making.construct(self.name, lambda: env.reset(seed=0))
        spaces = find_spaces(
            env.single_observation_space, env.single_action_space, MASK in info, self.action_masks
        )
        return EnvBatch(env, spaces)

    def _not_single(self, option: str) -> ConfigError:
        return ConfigError(
            f"--data.{option} needs single Gymnasium environments, and {self.name} is not one."
        )

    def _copies(self, probe: gym.Env, makers: Sequence[making.Factory], subprocess: bool) -> EnvBatch:
        def inspect() -> tuple[gym.Space, gym.Space, bool]:
            result = probe.reset(seed=0)
            info = result[-1] if isinstance(result, tuple) else None
            masked = mask_method(probe) is not None or (isinstance(info, dict) and MASK in info)
            return probe.observation_space, probe.action_space, masked

        with ExitStack() as on_failure:
            on_failure.callback(probe.close)
            observation, action, masked = making.construct(self.name, inspect)
            spaces = find_spaces(observation, action, masked, self.action_masks)
            local = [probe]
            for make in () if subprocess else makers[1:]:
                local.append(on_failure.enter_context(closing(make())))
            on_failure.pop_all()
        adapt = functools.partial(
            functools.partial(Stream, window=self.lifelong) if self.lifelong else Adapter,
            spaces=spaces,
            action_repeat=self.action_repeat,
            time_limit=None if self.lifelong else self.time_limit,
            time_limit_jitter=self.time_limit_jitter,
            action_masks=self.action_masks,
            make_task=self.make_task,
            mix=TaskMix(self.tasks, [1.0] * len(self.tasks)) if self.tasks else None,
        )
        options: dict[str, Any] = {"copy": False, "autoreset_mode": AutoresetMode.SAME_STEP}
        if not subprocess:
            copies = [functools.partial(adapt, env) for env in local]
            return LocalCopies(SyncVectorEnv(copies, **options), spaces)
        probe.close()
        copies = [functools.partial(_adapted, adapt, make) for make in makers]
        return SubprocessCopies(start_workers(copies, **options), spaces)


def _adapted(adapt: Callable[[gym.Env], Adapter], make: making.Factory) -> Adapter:
    return adapt(make())
