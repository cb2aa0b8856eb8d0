"""From a name to one environment."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import find_highest_version, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv

from lightning_rl.backend.signals import is_signal_exit
from lightning_rl.envs import builtin  # noqa: F401  Registers our own environments.
from lightning_rl.envs.seeding import reseeded
from lightning_rl.errors import (
    ConfigError,
    LightningRLError,
    in_brief,
    missing_extra,
    notice_once,
    suggest,
    users_frames,
)
from lightning_rl.imports import import_module, import_object

# Id prefixes whose package registers them on import, and the extra that installs it.
FAMILIES = {
    "ALE/": ("ale_py", "atari"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "BabyAI-": ("minigrid", "minigrid"),
    "LightningRL/Rooms": ("minigrid", "minigrid"),
}
# Words of Gymnasium's own message about a missing dependency.
DEPENDENCIES = {"box2d": "box2d", "mujoco": "mujoco", "opencv": "atari"}

T = TypeVar("T")
Factory = Callable[..., Any]
_TAKEN: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def resolve(env: str | Factory) -> str | Factory:
    """A registered id or a factory. Imports whatever the name asks for."""
    if callable(env):
        return env
    if not isinstance(env, str):
        raise ConfigError("Pass an id, or a function that makes the environment: each copy must be its own.")
    module_name, _, name = env.rpartition(":")
    package = (module_name or name).partition(".")[0]
    if package in ("pettingzoo", "mpe2") and importlib.util.find_spec(package) is None:
        raise missing_extra(env, "pettingzoo")
    module = import_module(module_name) if module_name else None
    for prefix, (package, extra) in FAMILIES.items():
        if name.startswith(prefix) or (extra == "atari" and "NoFrameskip-" in name):
            try:
                importlib.import_module(package)
            except ImportError:
                raise missing_extra(name, extra) from None
    if name in gym.registry:
        return name
    if module is not None and hasattr(module, name):
        return getattr(module, name)
    if module is None and "." in name and "-" not in name.rpartition(".")[2]:
        if isinstance(found := import_object(name), ModuleType):
            factory = next((x for x in ("parallel_env", "env") if x in vars(found)), "FACTORY")
            raise ConfigError(
                f"{name} is a module. Name the function that makes the environment: {name}:{factory}"
            )
        return found
    try:
        namespace, base, version = parse_env_id(name)
        if version is None and (latest := find_highest_version(namespace, base)) is not None:
            return f"{name}-v{latest}"
    except gym.error.Error:
        pass
    hint = suggest(name, [*gym.registry, *dir(module or "")])
    raise ConfigError(
        f"There is no environment {env}.{hint or ' For your own, pass module:Id or module:factory.'}"
    )


def names_code(env: str) -> bool:
    """Whether making this environment imports a module that the name chooses."""
    return ":" in env or ("." in env and env not in gym.registry)


def accepts(factory: Factory, argument: str) -> bool:
    # A metaclass, as TorchRL's, hides the arguments of `__init__`.
    forms = [factory, factory.__init__] if isinstance(factory, type) else [factory]  # type: ignore[misc]
    try:
        return any(argument in inspect.signature(form).parameters for form in forms)
    except (TypeError, ValueError):
        return False


def is_batched_id(env_id: str) -> bool:
    """Whether its entry point takes `num_envs`."""
    if (spec := gym.registry.get(env_id)) is None or spec.entry_point is None:
        return False
    entry = spec.entry_point
    return accepts(
        construct(env_id, lambda: load_env_creator(entry)) if isinstance(entry, str) else entry, "num_envs"
    )


def construct(what: str, build: Callable[[], T]) -> T:
    """Call `build`, turning its failure into a message about `what`. A warning is shown for one copy only."""
    try:
        with _warning_once():
            return build()
    except LightningRLError:
        raise
    except (Exception, SystemExit) as error:
        if is_signal_exit(error):
            raise
        if isinstance(error, gym.error.DependencyNotInstalled | ImportError):
            for word, extra in DEPENDENCIES.items():
                if word in str(error).lower():
                    raise missing_extra(what, extra) from error
        reason = in_brief(error).split(" was raised from the environment creator")[0]
        if "unexpected keyword argument 'render_mode'" in reason:
            reason += ". To be filmed or shown, an environment must take render_mode and have render()."
        raise ConfigError(f"Cannot make {what}: {reason}{users_frames(error)}") from error


@contextlib.contextmanager
def _warning_once() -> Iterator[None]:
    """Python's own memory of what it has shown is cleared whenever a filter changes."""

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if not _Shown.silent and (key := (str(message), category)) not in _Shown.warnings:
            _Shown.warnings.add(key)
            usual(message, category, *where)

    usual = warnings.showwarning
    with warnings.catch_warnings():
        # pygame and Box2D's bindings warn of their own dependencies on import.
        warnings.filterwarnings("ignore", ".*(pkg_resources|builtin type).*")
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class _Shown:
    warnings: ClassVar[set[tuple[str, type[Warning]]]] = set()
    silent = False


def silence_construction() -> None:
    """In a worker: the process that started it has made the same environment, and shown its warnings."""
    _Shown.silent = True


def first_use(env: object) -> bool:
    """Whether no batch has taken this environment yet, or the one that had has released it."""
    first = id(env) not in _TAKEN
    _TAKEN[id(env)] = env
    return first


def release(env: object) -> None:
    _TAKEN.pop(id(env), None)


def returned_twice() -> ConfigError:
    return ConfigError("The factory returned one environment twice. It must make a new one each time.")


def own_copies(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for one copy of an environment, which it may change without another noticing."""
    memo: dict[int, Any] = {id(value): value for value in arguments.values() if _is_shared(value)}
    copies = {}
    for name, value in arguments.items():
        try:
            copies[name] = reseeded(copy.deepcopy(value, attempt := dict(memo)))
            memo = attempt
        except Exception as error:  # Such as a lock or a connection.
            notice_once(
                f"The argument {name} cannot be copied ({error}), so the environment's copies share it."
            )
            copies[name] = value
    return copies


def _is_shared(value: object) -> bool:
    """A method or a network is something live, such as an opponent. A read-only array needs no copy."""
    torch = sys.modules.get("torch")
    live = inspect.isroutine(value) or (torch is not None and isinstance(value, torch.nn.Module))
    return live or (isinstance(value, np.ndarray) and not value.flags.writeable)


def call_with_copies(factory: Factory, /, *args: Any, **kwargs: Any) -> Any:
    """Call a factory with `own_copies` of `kwargs`, and of whatever a `functools.partial` binds."""
    bound: dict[str, Any] = {}
    if isinstance(factory, functools.partial):
        bound = {f"#{place}": value for place, value in enumerate(factory.args, 1)}
        kwargs = factory.keywords | kwargs
        factory = factory.func
    copies = own_copies(bound | kwargs)
    return factory(*[copies.pop(place) for place in bound], *args, **copies)


def apply_wrappers(env: Any, wrappers: Sequence[Any]) -> Any:
    """Each wrapper is a callable, its import path, or `{import path: arguments}`."""
    for wrapper in wrappers:
        target, kwargs = wrapper, dict[str, Any]()
        if isinstance(wrapper, dict) and len(wrapper) == 1:
            ((target, kwargs),) = wrapper.items()
        if not (isinstance(target, str) or callable(target)) or not isinstance(kwargs or {}, dict):
            raise ConfigError(f"A wrapper is an import path or {{path: {{argument: value}}}}, not {wrapper}.")
        wrap = import_object(target) if isinstance(target, str) else target
        env = construct(f"the wrapper {target}", lambda: call_with_copies(wrap, env, **(kwargs or {})))  # noqa: B023
    return env


def make_native(env_id: str, num_envs: int, /, **kwargs: Any) -> VectorEnv:
    """A registered environment in its own vector form."""
    spec = gym.spec(env_id)
    if spec.vector_entry_point is None:
        raise ConfigError(f"{env_id} has no native vector form. Use --data.vectorization in_process.")
    if not (str(spec.vector_entry_point).startswith("ale_py.") and kwargs.get("reward_clipping", True)):
        return gym.make_vec(env_id, num_envs, "vector_entry_point", **kwargs)
    # Clipped as ALE would, but in a wrapper, beneath which the game's score can be read.
    kwargs["reward_clipping"] = False
    return gym.wrappers.vector.ClipReward(
        gym.make_vec(env_id, num_envs, "vector_entry_point", **kwargs), -1, 1
    )
