"""From whatever a factory makes to a batch that a collector can step."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from lightning_rl.backend.limits import resident_memory
from lightning_rl.config.schema import MAX_PROCESSES
from lightning_rl.envs import making
from lightning_rl.envs.adapters.copies import AdoptedCopies, LocalCopies, SubprocessCopies
from lightning_rl.envs.adapters.reset_modes import reset_mode
from lightning_rl.envs.adapters.vectors import WholeVector, remarks_within, vector_mask_method
from lightning_rl.envs.adapters.workers import in_each, start_workers
from lightning_rl.envs.agents.joint import JointEnv
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.lifelong import LifelongEnv
from lightning_rl.envs.reading import find_spaces, mask_method, remark_on_masks
from lightning_rl.envs.remarks import remarks_on
from lightning_rl.envs.restorable import RestorableEnv
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, notice_once, one_agent_only
from lightning_rl.spaces import MASK, Spaces

OPTIONS: dict[str, Any] = {"copy": False, "autoreset_mode": AutoresetMode.SAME_STEP}
MAX_SINGLE_COPIES, PILOT_COPIES = 16_384, 4
#: Python with NumPy and Gymnasium imported.
BYTES_PER_PROCESS = 30 * 2**20
#: Less growth than this says more about the allocator than about a copy.
MEASURABLE_BYTES = 16 * 2**20
#: Is told the bytes that each copy takes, as soon as that is known, and may refuse them.
Weigh = Callable[[float], None]
Opener = Callable[[EnvSource, int], AbstractContextManager[EnvBatch]]


def open_batch(source: EnvSource, num_envs: int, weigh: Weigh | None = None) -> EnvBatch:
    """A batch of environments. One that the user built as a batch keeps its own size."""
    if weigh and source.vectorization in ("native", "envpool") and num_envs > 4 * PILOT_COPIES:
        _weigh_pilot(source, weigh)
    return as_batch(source, source.make(num_envs), num_envs, weigh)


def _weigh_pilot(source: EnvSource, weigh: Weigh) -> None:
    """Such a batch is made at once, and a MuJoCo copy in EnvPool can take 80 MiB."""
    with closing(source.make(1)):  # It pays for the imports.
        before = resident_memory()
        with closing(source.make(PILOT_COPIES)):
            grown = resident_memory() - before
    if grown > MEASURABLE_BYTES:
        weigh(grown / PILOT_COPIES)


def is_single(env: Any) -> bool:
    """Isaac Lab's and ManiSkill's batches are `gym.Env`s too, with the attributes of a vector."""
    return isinstance(env, gym.Env) and not _looks_like_vector(env) and not _follows_rsl_rl(env)


def _follows_rsl_rl(env: Any) -> bool:
    return hasattr(type(env), "get_observations") and hasattr(env, "num_actions") and hasattr(env, "num_envs")


def _looks_like_vector(env: Any) -> bool:
    if hasattr(type(env), "specs"):  # TorchRL's, where asking for an attribute that is missing can recurse.
        return False
    layers = env, getattr(env, "unwrapped", env)
    return any(hasattr(x, "num_envs") and hasattr(x, "single_action_space") for x in layers)


def as_batch(source: EnvSource, env: Any, num_envs: int, weigh: Weigh | None = None) -> EnvBatch:
    """`open_batch`, from the first thing that the source made."""
    if is_single(env):
        _check_count(source, env, num_envs)
        if source.autoreset:
            env.close()
            raise ConfigError(
                f"--data.autoreset is for vector environments, and {source.name} is a single one."
            )
        copies = _copies(source, env, [source.make] * num_envs, source.vectorization == "subprocess", weigh)
        if isinstance(env, JointEnv):
            copies.seating, copies.takes_tasks = env.seating, False
        return copies
    if source.tasks or source.lifelong:
        env.close()
        raise _not_single(source, "tasks" if source.tasks else "lifelong")
    if type(env) in (SyncVectorEnv, AsyncVectorEnv):
        return _users_copies(source, env)
    if isinstance(env, VectorEnv) or _follows_rsl_rl(env) or _looks_like_vector(env):
        _refuse_frame_options(source)
        return _whole_vector(source, env)
    # Not at the top: worker processes import this module, and need no torch.
    from torchrl.envs import EnvBase

    from lightning_rl.envs.adapters.torchrl import open_torchrl

    if not isinstance(env, EnvBase):
        raise ConfigError(
            f"{source.name} made a {type(env).__name__}, not a Gymnasium, PettingZoo, TorchRL or rsl_rl "
            "environment."
        )
    _refuse_frame_options(source)
    if not env.batch_size:
        _check_count(source, env, num_envs)
    return open_torchrl(env, source, num_envs)


def opened(source: EnvSource, num_envs: int) -> AbstractContextManager[EnvBatch]:
    return closing(open_batch(source, num_envs))


def learners_spaces(envs: EnvBatch) -> list[Spaces]:
    """Those of each policy that learns."""
    return [envs.spaces] if envs.seating is None else [side.spaces for side in envs.seating.learners]


def open_spaces(source: EnvSource) -> Spaces:
    """For a data set, which holds one agent's steps."""
    with closing(open_batch(source, 1)) as envs:
        if envs.seating is not None:
            raise one_agent_only("A data set")
        return envs.spaces


def _check_count(source: EnvSource, first: Any, count: int) -> None:
    most = MAX_PROCESSES if source.vectorization == "subprocess" else MAX_SINGLE_COPIES
    if count > most:
        first.close()
        raise ConfigError(
            f"--data.num_envs asks for {count:,} copies of {source.name}, which is a single environment. The "
            f"limit is {most:,}; a batched one may have more."
        )


def _not_single(source: EnvSource, option: str) -> ConfigError:
    return ConfigError(f"--data.{option} needs single Gymnasium environments, and {source.name} is not one.")


def _refuse_frame_options(source: EnvSource) -> None:
    if source.action_repeat > 1 or source.time_limit:
        raise _not_single(source, "time_limit" if source.time_limit else "action_repeat")


def _probe(env: gym.Env) -> tuple[bool, list[Any], list[str]]:
    """Whether it has a method for masks, other names that may be a mask's, and what to tell its user."""
    result = env.reset(seed=0)
    info = result[-1] if isinstance(result, tuple) else None
    keys = list(info) if isinstance(info, dict) else []
    if env.has_wrapper_attr(MASK):
        keys.append(f"{MASK}()")
    return mask_method(env) is not None, keys, remarks_on(env)


def _spaces(source: EnvSource, observation: gym.Space, action: gym.Space, found: Sequence[Any]) -> Spaces:
    """`found` holds what `_probe` gives, for one copy or several."""
    keys = {key for _, keys, _ in found for key in keys}
    masked = MASK in keys or any(method for method, _, _ in found)
    spaces = find_spaces(observation, source.bounded(action), masked, source.action_masks, source.like)
    remark_on_masks(spaces, keys)
    for _, _, remarks in found:
        for remark in remarks:
            notice_once(remark)
    return spaces


def _adapter(source: EnvSource, spaces: Spaces, own_process: bool) -> Callable[[gym.Env], RestorableEnv]:
    return functools.partial(
        functools.partial(LifelongEnv, window=source.lifelong) if source.lifelong else RestorableEnv,
        spaces=spaces,
        action_repeat=source.action_repeat,
        time_limit=None if source.lifelong else source.time_limit,
        time_limit_jitter=source.time_limit_jitter,
        raw_returns=source.raw_returns,
        own_process=own_process,
        info_keys=tuple(source.info_keys),
        mix=TaskMix(source.tasks, [1.0] * len(source.tasks)) if source.tasks else None,
    )


def _copies(
    source: EnvSource,
    first: gym.Env,
    makers: Sequence[making.Factory],
    subprocess: bool,
    weigh: Weigh | None = None,
) -> EnvBatch:
    with ExitStack() as on_failure:
        on_failure.callback(first.close)
        found, observation, action = making.construct(
            source.name, lambda: (_probe(first), first.observation_space, first.action_space)
        )
        spaces = _spaces(source, observation, action, [found])
        local, before = [first], resident_memory()
        if weigh and subprocess:
            weigh(BYTES_PER_PROCESS)
        for make in () if subprocess else makers[1:]:
            local.append(on_failure.enter_context(closing(make())))
            if weigh and (grown := resident_memory() - before) > MEASURABLE_BYTES:
                weigh(grown / (len(local) - 1))
        on_failure.pop_all()
    adapt = functools.partial(_adapter(source, spaces, subprocess), make_task=source.make_task)  # type: ignore[call-arg]
    if not subprocess:
        return LocalCopies(SyncVectorEnv([functools.partial(adapt, env) for env in local], **OPTIONS), spaces)
    first.close()
    copies = [functools.partial(_adapted, adapt, make) for make in makers]
    return SubprocessCopies(start_workers(copies, **OPTIONS), spaces)


def _adapted(adapt: Callable[[gym.Env], RestorableEnv], make: making.Factory) -> RestorableEnv:
    return adapt(make())


def _users_copies(source: EnvSource, vector: SyncVectorEnv | AsyncVectorEnv) -> EnvBatch:
    """Its copies are stepped as they are, each in a `RestorableEnv`."""
    remote = isinstance(vector, AsyncVectorEnv)
    if not making.first_use(vector) or vector.closed:
        notice_once(
            "The factory returned one vector environment twice, so this time it is rebuilt from its env_fns, "
            "without whatever was done to it later. Make a new one each time."
        )
        return _copies(source, vector.env_fns[0](), vector.env_fns, remote)
    found = making.construct(source.name, lambda: in_each(vector, _probe))
    spaces = _spaces(source, vector.single_observation_space, vector.single_action_space, found)
    adapt = _adapter(source, spaces, remote)
    if isinstance(vector, AsyncVectorEnv):
        return AdoptedCopies(vector, spaces, adapt)
    return LocalCopies(
        SyncVectorEnv([functools.partial(adapt, env) for env in vector.envs], **OPTIONS), spaces
    )


def _whole_vector(source: EnvSource, vector: Any) -> EnvBatch:
    from lightning_rl.envs.adapters.simulators import first_tensor, open_simulator  # It imports torch.

    if not making.first_use(getattr(vector, "unwrapped", vector)) and not getattr(vector, "closed", False):
        raise making.returned_twice()
    if _follows_rsl_rl(vector):
        return open_simulator(vector, source)
    observed, info = making.construct(source.name, lambda: vector.reset(seed=0))
    if first_tensor(observed) is not None:
        return open_simulator(vector, source, observed)
    if not isinstance(vector, VectorEnv):
        raise ConfigError(
            f"{source.name} has several copies and gives arrays, so it must be a Gymnasium VectorEnv."
        )
    if not isinstance(info, dict):
        raise ConfigError(f"{source.name} must give its infos as one dict. Leave out DictInfoToList.")
    found = (vector_mask_method(vector) is not None, list(info), remarks_within(vector))
    spaces = _spaces(source, vector.single_observation_space, vector.single_action_space, [found])
    mode = reset_mode(vector, source, vector.single_action_space, vector.num_envs)
    return WholeVector(vector, spaces, source.raw_returns, tuple(source.info_keys), mode)
