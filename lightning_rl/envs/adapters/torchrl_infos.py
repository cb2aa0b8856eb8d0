"""A TorchRL environment's own numbers: those in its TensorDict, and the `info` that its wrapper drops."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

from lightning_rl.envs.adapters.torchrl_scores import SCORE_KEYS, base_env
from lightning_rl.envs.infos import Patterns, batch_reports, join_reports, keep_reports, with_final
from lightning_rl.envs.reading import Arrays


class _Listener:
    """An info reader that leaves the TensorDict alone, since what it added would become an observation."""

    def __init__(self, patterns: Patterns, count: int | None) -> None:
        self._patterns, self._count, self._kept = patterns, count, dict[str, Any]()

    def __call__(self, info: dict[str, Any], data: TensorDictBase) -> None:
        if "done" not in data:  # A reset.
            return
        if self._count is None:
            keep_reports(info, self._kept, self._patterns)
            return
        self._kept = batch_reports(info, self._count, self._patterns)[0]
        if isinstance(final := info.get("final_info"), dict):
            last = batch_reports(final, self._count, self._patterns)[0]
            self._kept = with_final(self._kept, last, data["done"].reshape(-1).numpy(force=True))

    def take(self) -> dict[str, Any]:
        kept, self._kept = self._kept, {}
        return kept


def listening(env: EnvBase, patterns: Patterns) -> EnvBase:
    """Give the environment, or each that a batch has yet to make, a `lightning_rl_reports` method."""
    base = base_env(env)
    if isinstance(base, SerialEnv | ParallelEnv):
        makers = (partial(_make_listening, make, patterns) for make in base.create_env_fn)
        base.create_env_fn = list(map(CloudpickleWrapper, makers))
    elif isinstance(base, GymWrapper):
        listener = _Listener(patterns, base.batch_size.numel() if base.batch_size else None)
        base.info_dict_reader.insert(0, listener)  # TorchRL's own takes `final_info` out.
        base.lightning_rl_reports = listener.take
    return env


def _make_listening(make: Callable[..., EnvBase], patterns: Patterns, **kwargs: Any) -> EnvBase:
    return listening(make(**kwargs), patterns)


def reports_of(
    env: EnvBase, after: TensorDictBase, patterns: Patterns, heard: bool
) -> tuple[Arrays, dict[int, str]]:
    """`heard` is whether the environment is `listening` to a wrapper's `info`."""
    count, tree = env.batch_size[0], after.exclude(*SCORE_KEYS, "position").cpu().to_dict()
    logs, reasons = batch_reports(tree | tree.pop("info", {}), count, patterns)
    taken = base_env(env).lightning_rl_reports() if heard else []
    if isinstance(taken, dict):
        return logs | taken, reasons
    heard_logs, heard_reasons = join_reports(taken)
    return logs | heard_logs, reasons | heard_reasons
