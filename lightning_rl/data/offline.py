"""The datamodule of offline training."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np
import torch

from lightning_rl.config.schema import Count, Proportion
from lightning_rl.core.batches import Round, Transitions
from lightning_rl.core.meter import Meter
from lightning_rl.core.modes import evaluating
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run
from lightning_rl.data.datasets.demands import check_demands
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.datasets.splitting import (
    hold_out_episodes,
    hold_out_tail,
    hold_out_tasks,
    unseen_source,
)
from lightning_rl.data.datasets.table import Table
from lightning_rl.data.pairing import check_offline, collects_nothing, refuse_extensions
from lightning_rl.data.rounds import ROUND_UPDATES, RoundDataModule, Rounds, Seed
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.seeding import DATASET, seed_globals
from lightning_rl.envs.source import Vectorization
from lightning_rl.errors import ConfigError, notices
from lightning_rl.spaces import Spaces

HELD_OUT_BATCHES = 16


class OfflineDataModule(RoundDataModule):
    """Draws every batch from a data set. The budget, all intervals and the curves count updates.

    Args:
        dataset: The data to learn from: a Minari id or folder, or an NPZ, HDF5, CSV or Parquet file. It may
            also be a recipe, which is a mapping of `policies`, `episodes`, `seed` and `max_steps` that is
            recorded in `env` on first use.
        env: The environment to evaluate in: a Gymnasium id, or a class or function or its import path. The
            data must fit its spaces. Default: none, so only held-out losses are measured.
        steps: The budget in updates.
        seed: The seed of the networks, batches and evaluation. Default: drawn from torch's generator.
        holdout: The fraction of the episodes that is kept out of training, to measure held-out losses. For a
            meta-learner it is the fraction of the tasks, taken from the end. Default: 0.1, or 0 if the policy
            is evaluated in `env`; for a meta-learner, 0.2.
        env_kwargs: Keyword arguments for the environment. On the command line, `--data.env_kwargs.KEY VALUE`
            sets one. Default: none.
        wrappers: Wrappers to apply, innermost first. Each is an import path, or `{path: arguments}`.
        vectorization: How the copies are stepped. `in_process` steps them one after another, and `subprocess`
            in a process each, which pays when a step takes a millisecond or more. `native` uses the
            environment's own vector form and `envpool` uses EnvPool's; with those two, a run does not resume
            exactly.
        action_repeat: Repeat each action for this many frames of the environment, up to 100,000, and sum
            their rewards. They count as one step.
        time_limit: Truncate episodes after this many frames. It replaces the limit of a registered id, but
            not one that a factory applies. Default: the environment's own limit.
        action_masks: Obey an `action_mask` in the observations or infos.
        tasks: A list of variants of the environment. Every task is evaluated, and a recipe is recorded in
            each.
        task_id: Show the policy which task it is in. The observation becomes a Dict of `observation` and
            `task`, the task's index. It needs `tasks`.
        raw_returns: Which rewards the logged returns sum: if true, those beneath all wrappers and transforms,
            and if false, those that the outermost one gives. Default: those beneath the wrappers that only
            serve learning, such as `NormalizeReward`.
        info_keys: Log the numbers in `info` whose keys match these patterns, as in `reward_*`. Nested keys
            are joined by a slash, as in `stats/*`.
        columns: Which of a file's arrays or columns hold the `observations`, `actions`, `rewards` and so on.
            It maps each of those keys to a name, a pattern or a list of them, or to null if the file has no
            such thing. Default: those with the usual names.
    """

    table: Table
    num_envs = 1
    adjustable_options = frozenset({"info_keys"})

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Mapping[str, Any],
        env: str | Callable[..., Any] | None = None,
        steps: Count = 100_000,
        seed: Seed | None = None,
        holdout: Proportion | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        vectorization: Vectorization = "in_process",
        action_repeat: int = 1,
        time_limit: int | None = None,
        action_masks: bool = True,
        tasks: Sequence[Any] = (),
        task_id: bool = False,
        raw_returns: bool | None = None,
        info_keys: str | Sequence[str] = (),
        columns: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(OfflineDataModule, arguments := dict(locals()), offline=True)
        self._dataset, self._env = dataset, None if env is None else self._make_source(arguments)
        if self._env is None:
            given = {"env_kwargs": env_kwargs, "wrappers": wrappers, "time_limit": time_limit, "tasks": tasks}
            given |= {"action_repeat": action_repeat != 1, "task_id": task_id, "raw_returns": raw_returns}
            given["info_keys"] = info_keys
            if option := next(filter(given.get, given), None):
                raise ConfigError(f"--data.{option} needs --data.env.")
        #: Where the policy is evaluated, if anywhere.
        self.source = self._env

    def _open(self, like: Spaces | None = None) -> Table:
        from lightning_rl.data.datasets.opening import open_table  # Online runs need not import Minari.

        spaces = open_spaces(replace(self._env, like=like)) if self._env else None
        use_masks, columns = self.options["action_masks"], self.options["columns"]
        return open_table(self._dataset, self._env, spaces, use_masks, like, columns)

    def probe_spaces(self) -> Spaces:
        return self._open().spaces

    def setup(self, stage: str) -> None:
        if self._goes_on(stage):
            return
        self._begin_run(self, check_offline)
        if self.current_run.algorithm.needs.acts and self._env is None and self.table.env:
            notices.warning(
                f"{self.table.name} was recorded in {self.table.env}. To evaluate there, pass it as "
                "--data.env."
            )
        seed_globals(self.seed)  # Again, so that the networks do not depend on what was already cached.

    def _read_spaces(self, like: Spaces | None) -> None:
        algorithm = self.current_run.algorithm
        needs, self.table, self._measured = algorithm.needs, self._open(like), False
        self.spaces = self.table.spaces.with_images(algorithm.images_option)
        assert needs.replay is not None
        check_demands(algorithm, self.table)
        self.source, share = self._env if needs.acts else None, self.options["holdout"]
        sampler = functools.partial(
            Sampler, self.table, needs=needs.replay, stack=algorithm.frame_stack, device=self._device
        )
        if needs.replay.groups and needs.replay.groups.by == "task":
            held = hold_out_tasks(self.table, share)
            self.source = self.source and unseen_source(self.source, self.table, held)
        elif "ends" in self.table.lacks and len(self.table.ends) == 1:
            cut, only = hold_out_tail(self.table, share, evaluated=self.source is not None), np.arange(1)
            self.sampler = sampler(only, seed=self.own_seed(DATASET), stretch=slice(cut))
            self.held_out = sampler(only, seed=0, stretch=slice(cut, None)) if cut < len(self.table) else None
            return
        else:
            held = hold_out_episodes(self.table, share, evaluated=self.source is not None)
        self.sampler = sampler(np.flatnonzero(~held), seed=self.own_seed(DATASET))
        self.held_out = sampler(np.flatnonzero(held), seed=0) if held.any() else None

    def train_dataloader(self) -> Rounds:
        # Only now are the weights loaded and on their device.
        algorithm = self.current_run.algorithm
        refuse_extensions("--data.dataset", algorithm)
        if not self._measured:
            for part in algorithm.perceptions():
                self.sampler.measure(part.preprocess)
            self._measured = True
        # The first round may be a short one.
        steps = self._steps_in_epoch() and self._steps_in_epoch() + self.clock.step % ROUND_UPDATES
        return Rounds(self.rounds, math.ceil(steps / ROUND_UPDATES))

    def rounds(self) -> Iterator[Round]:
        clock = self.clock
        while not (clock.over or self.current_run.epoch_over):
            self._restore_randomness()
            # Rounds end at the same counts wherever a run was resumed.
            updates = min(ROUND_UPDATES - clock.step % ROUND_UPDATES, clock.budget - clock.step)
            yield Round(None, self.sampler, updates)

    def held_out_batches(self, count: int = HELD_OUT_BATCHES) -> Iterator[Transitions]:
        """The same batches at every call and in every run, so that their losses can be compared."""
        if self.held_out is not None:
            yield from self.held_out.reseeded(0).batches(count)

    def validate(self) -> dict[str, float]:
        if self.held_out is None:
            return {}
        meter, algorithm = Meter(), self.current_run.algorithm
        with own_randomness(0), torch.no_grad(), evaluating(algorithm):
            for batch in self.held_out_batches():
                meter.add(algorithm.held_out(batch))
            meter.add(algorithm.summarize_held_out(self.held_out_batches()))
        meter.settle()
        return {f"holdout/{name}": value for name, value in meter.drain().items()}

    def set_tasks(self, *args: object, **kwargs: object) -> NoReturn:
        raise collects_nothing("A change of tasks")

    def state_dict(self) -> dict[str, Any]:
        if self._weights_only:
            return {}
        state = {"seed": self.seed, "clock": self.clock.state_dict(), "rng": self._randomness()}
        return state | {"sampler": self.sampler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state_dict["sampler"])
        self.clock.load_state_dict(state_dict["clock"])
        self.seed, self._saved_rng, self._measured = state_dict["seed"], state_dict["rng"], True


def table_of(run: Run) -> Table:
    """For an algorithm that learns only from a data set."""
    return cast(OfflineDataModule, run.data).table
