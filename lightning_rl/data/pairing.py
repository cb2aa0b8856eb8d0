"""Refusing, by name, an algorithm and a source of data that cannot work together."""

from typing import Any

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.extension import Extension
from lightning_rl.data.collect.runners import Runners
from lightning_rl.errors import ConfigError


def check_online(algorithm: Algorithm, options: dict[str, Any], runners: Runners, ranks: int) -> None:
    needs, name = algorithm.needs, type(algorithm).__name__
    if needs.learns_from == "dataset":
        raise ConfigError(
            f"{name} learns from a data set. Name one with --data.dataset (from Python, OfflineDataModule)."
        )
    given = [option for option in ("warmup_steps", "buffer_size", "prefill") if options[option]]
    if options["buffer_device"] != "cpu":
        given.append("buffer_device")
    if given and needs.replay is None:
        raise ConfigError(f"--data.{given[0]} needs replay, and {name} has none.")
    sized = {
        "--model.compile": algorithm.compile_update and needs.replay is None,
        "--runners.count": runners.count,
        "Training on several ranks": ranks > 1,
    }
    if options["rollout_episodes"] and (reason := next(filter(sized.get, sized), None)):
        raise ConfigError(f"{reason} needs rollouts of one size: use --data.rollout_steps.")
    if runners.max_lag and needs.replay is None and not needs.corrects_lag:
        raise ConfigError(
            f"{name} cannot learn from an older policy's rollouts, so --runners.max_lag must be 0."
        )
    if options["prefill"] is not None:
        _check_reading("--data.prefill", algorithm, runners, ranks)
        if options["reward_clip"]:
            raise ConfigError("--data.reward_clip would leave the rewards of --data.prefill unclipped.")


def check_offline(algorithm: Algorithm, ranks: int) -> None:
    if algorithm.needs.learns_from == "environment":
        raise ConfigError(
            f"{type(algorithm).__name__} cannot learn from a data set alone. Use BC, AWAC or IQL; or, with "
            "an algorithm that has replay, --data.prefill in place of --data.dataset."
        )
    _check_reading("--data.dataset", algorithm, Runners(), ranks)


def _check_reading(option: str, algorithm: Algorithm, runners: Runners, ranks: int) -> None:
    replay = algorithm.needs.replay
    unsupported = {
        "--runners.count": runners.count,
        "several ranks (--trainer.devices)": ranks > 1,
        "prioritised replay": replay is not None and replay.priority,
        f"{type(algorithm).__name__}, which does not learn from transitions": replay is None or replay.length,
    }
    if reason := next(filter(unsupported.get, unsupported), None):
        raise ConfigError(f"{option} cannot be combined with {reason}.")


def refuse_extensions(option: str, algorithm: Algorithm) -> None:
    """Ours, and any that watch fresh steps or look into the replay. This comes after callbacks' `setup`."""
    for extension in algorithm.extensions.values():
        kind: Any = type(extension)
        watches = kind.observe is not Extension.observe or kind.rewrite_drawn is not Extension.rewrite_drawn
        if watches or kind.__module__.startswith("lightning_rl."):
            raise ConfigError(f"{option} cannot be combined with the extension {extension.name}.")


def collects_nothing(option: str) -> ConfigError:
    return ConfigError(f"{option} does not apply to --data.dataset, which collects nothing.")


def transitions_refusal(algorithm: Algorithm) -> str | None:
    if (replay := algorithm.needs.replay) is None or replay.length:
        return "it needs a replay of transitions. Use SAC, TD3 or DQN."
    return None


def require_transitions(option: str, algorithm: Algorithm) -> None:
    """Asked before the networks are built, where a fault of the observations would hide this one."""
    if reason := transitions_refusal(algorithm):
        raise ConfigError(f"{option} cannot extend {type(algorithm).__name__}: {reason}")
