"""The datamodule of online training."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from lightning_rl.backend.ranks import Ranks
from lightning_rl.core.batches import Round
from lightning_rl.data.collect.runners import RunnerPool, Runners
from lightning_rl.data.datasets.prefill import Prefilled, open_prefill
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.pairing import check_online, refuse_extensions
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.data.rounds import RoundDataModule, Rounds, round_sizes
from lightning_rl.data.supply import Supply
from lightning_rl.data.task_setting import TaskSetting
from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.envs.seeding import DATASET, GLOBALS, REPLAY, TRAINING, seed_globals
from lightning_rl.envs.source import EnvSource, Vectorization
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import (
    ConfigError,
    RunnerLost,
    TrainingError,
    at_least,
    between,
    notices,
    one_of,
    positive,
)
from lightning_rl.evaluation.evaluator import open_spaces
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces

COUNTS = ("num_envs", "rollout_steps", "rollout_episodes", "warmup_steps", "buffer_size", "pretrain_updates")


class EnvDataModule(TaskSetting, RoundDataModule):
    """Collects one round of experience per Lightning batch, and alone counts environment steps.

    Options left unset take the algorithm's defaults.

    Args:
        env: A Gymnasium id (also `module:Id`), or a factory or its import path (also `file.py:name`).
        num_envs: Copies of the environment, for each learner rank. Its runners share them out.
        steps: The budget in environment steps. The last round is finished, so a run can end a little later.
        seed: Seeds the networks, environments and replay. Default: drawn from torch's generator.
        env_kwargs: Arguments of the environment.
        wrappers: Import paths, or `{path: arguments}`, innermost first.
        vectorization: Step the copies in this process or in one process each; or use the environment's
            native vector form, or EnvPool's.
        rollout_steps: Steps of each copy per round.
        rollout_episodes: Instead, end a round when this many episodes have ended.
        warmup_steps: Random steps before replay updates begin.
        buffer_size: The replay's capacity in steps. Default: a million, or as many as fit in 2 GiB.
        buffer_device: Keep the replay in main memory, or on the model's device.
        action_repeat: Frames per step; their rewards are summed.
        time_limit: Frames per episode, in place of the registered limit.
        time_limit_jitter: Vary each training episode's limit by up to this share.
        reward_clip: Learn from rewards clipped to ± this. Logged returns stay raw.
        action_masks: Obey a mask in the observation's or info's `action_mask`, or from `action_masks()`.
        tasks: Variants of the environment: ids, or mappings of `Task`'s arguments. Each episode draws one.
        task_id: Show the policy which task it is in, under the observation's key `task`.
        lifelong: Never reset. Statistics, and changes of task, go by windows of this many steps.
        prefill: A data set, named as for `OfflineDataModule`, that is replayed beside what is collected.
        prefill_share: Its share of each batch. Default: its share of all the steps in replay.
        pretrain_updates: Updates on it alone, before the first step.
        runners: Collect in other processes.
        raw_returns: Log returns from the rewards beneath all wrappers and transforms; or if false, from those
            above them. Default: beneath those that only serve learning.
    """

    adjustable_options = frozenset(
        {"rollout_steps", "rollout_episodes", "warmup_steps", "buffer_device", "prefill_share"}
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int | None = None,
        steps: int = 100_000,
        seed: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        vectorization: Vectorization = "in_process",
        rollout_steps: int | None = None,
        rollout_episodes: int | None = None,
        warmup_steps: int | None = None,
        buffer_size: int | None = None,
        buffer_device: Literal["cpu", "model"] = "cpu",
        action_repeat: int = 1,
        time_limit: int | None = None,
        time_limit_jitter: float = 0.0,
        reward_clip: float | None = None,
        action_masks: bool = True,
        tasks: Sequence[Any] = (),
        task_id: bool = False,
        lifelong: int | None = None,
        prefill: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        prefill_share: float | None = None,
        pretrain_updates: int | None = None,
        runners: Runners | None = None,
        raw_returns: bool | None = None,
    ) -> None:
        super().__init__(dict(locals()), COUNTS, offline=False)
        at_least(1, "data", num_envs=num_envs, buffer_size=buffer_size)
        at_least(1, "data", rollout_steps=rollout_steps, rollout_episodes=rollout_episodes)
        at_least(0, "data", warmup_steps=warmup_steps, pretrain_updates=pretrain_updates)
        between(0, 1, "data", prefill_share=prefill_share)
        positive("data", reward_clip=reward_clip)
        one_of(("cpu", "model"), "data", buffer_device=buffer_device)
        if rollout_steps and rollout_episodes:
            raise ConfigError("Set --data.rollout_steps or --data.rollout_episodes, and the other to null.")
        if prefill is None and (pretrain_updates or prefill_share is not None):
            raise ConfigError(
                f"--data.{'pretrain_updates' if pretrain_updates else 'prefill_share'} needs --data.prefill."
            )
        self.source = EnvSource(
            env,
            env_kwargs or {},
            wrappers,
            vectorization,
            action_repeat,
            time_limit,
            time_limit_jitter,
            action_masks,
            tasks,
            task_id,
            lifelong,
            raw_returns=raw_returns,
        )
        self.options["tasks"] = plain([task.describe() for task in self.source.tasks])
        self.rollout_episodes, self.reward_clip = self.options["rollout_episodes"] or 0, reward_clip
        self.replay: Replay | SequenceReplay | None = None
        self.supply: Supply | None = None
        self.prefill: Sampler | None = None
        self._prefill_name, self._started = prefill, False
        self._saved: dict[str, Any] | None = None

    @property
    def stock(self) -> bool:
        """Whether the environments are TorchRL's."""
        return self.supply is not None and self.supply.stock

    def probe_spaces(self) -> Spaces:
        return open_spaces(self.source)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        algorithm: Any = self.trainer.lightning_module
        ranks = Ranks(self.trainer.global_rank, self.trainer.world_size)
        check_online(algorithm, self.options, self.runners, ranks.size)
        self._begin_run(ranks)
        self._saved, self._emptied_at, self.task_mix = None, 0, None
        self._read_spaces(algorithm, algorithm.built_for)
        for remark in self.spaces.remarks():
            notices.warning(remark)
        self._begin_tasks()
        # Again, so that the networks do not depend on what making the environments drew.
        seed_globals(self.seed)

    def _read_spaces(self, algorithm: Any, like: Spaces | None) -> None:
        assert self.trainer is not None
        if self.supply is not None:
            self.supply.close()
        options, needs, self.source = self.options, algorithm.needs, replace(self.source, like=like)
        usual = 1 if self.source.lifelong else needs.num_envs
        if count := self.runners.count:
            wanted = options["num_envs"] or math.ceil(usual / count) * count
            self.supply = RunnerPool(self.source, wanted, self.runners, self.clock, needs.replay is None)
        else:
            self.supply = Supply(self.source, options["num_envs"] or usual)
        self.supply.tasks = self.task_mix
        self.spaces = self.supply.spaces.with_images(algorithm.images_option)
        self.num_envs, self._meter = self.supply.num_envs, algorithm.meter
        if options["num_envs"] not in (None, self.num_envs):
            raise ConfigError(
                f"--data.num_envs is {options['num_envs']}, but {self.source.name} has {self.num_envs}."
            )
        default_steps = 0 if self.rollout_episodes else math.ceil(needs.round_steps / self.num_envs)
        self.rollout_steps: int = options["rollout_steps"] or default_steps
        self.warmup_steps, self.replay = 0, None
        if needs.replay is not None:
            self._open_replay(algorithm, self.trainer.strategy.root_device)

    def _open_replay(self, algorithm: Any, device: torch.device) -> None:
        options, needs, warmup = self.options, algorithm.needs.replay, self.options["warmup_steps"]
        usual = needs.warmup_steps
        if self._prefill_name is not None:
            self.prefill = open_prefill(
                self._prefill_name, self.source, self.spaces, algorithm, self.own_seed(DATASET), device
            )
            self.metrics, self.clock.pretrain_updates = (
                self.prefill.table.metrics,
                options["pretrain_updates"] or 0,
            )
            usual = 0
        one_sequence_each = (needs.length or 0) * self.num_envs * self.clock.ranks.size
        self.warmup_steps = max(usual if warmup is None else warmup, one_sequence_each)
        if self.warmup_steps >= self.clock.budget:
            notices.warning(f"The warm-up takes {self.warmup_steps:,} steps, so this run makes no updates.")
        self._new_replay = functools.partial(
            SequenceReplay if needs.length else Replay,
            self.spaces,
            needs,
            options["buffer_size"],
            self.num_envs,
            algorithm.frame_stack,
            device=device if options["buffer_device"] == "model" else None,
            batch_device=device,
        )
        self.replay = self._new_replay(seed=self.own_seed(REPLAY))

    def empty_replay(self) -> None:
        """Updates then wait for as many steps as the warm-up took."""
        if self.replay is not None:
            self._emptied_at = self.clock.env_steps
            self.replay = None  # First, so that there is memory for the next.
            self.replay = self._new_replay(seed=self.own_seed(REPLAY, self.clock.env_steps))

    def train_dataloader(self) -> Rounds:
        # Only now are the weights loaded and on their device.
        assert self.trainer is not None and self.supply is not None
        if not self._started:
            self._start(self.supply, self.trainer.lightning_module)
        clock = self.clock
        left = 0 if clock.over else clock.budget - clock.env_steps
        # An upper bound where rounds vary: a vector environment can spend every other step on resets.
        steps = self.rollout_steps * self.num_envs * clock.ranks.size
        most = math.ceil(left / steps) if self.supply.regular and steps else 2 * left
        return Rounds(self.rounds, most + len(round_sizes(clock.updates, clock.pretrain_updates)))

    def _start(self, supply: Supply, algorithm: Any) -> None:
        saved, clock = self._saved, self.clock
        if self.tasks_claimed_by != "--continual.method" and any(task.steps for task in self.tasks):
            notices.warning("A task's `steps` has no effect without --continual.method.")
        if self.prefill is not None:
            refuse_extensions("--data.prefill", algorithm)
            if saved is None:
                self.prefill.measure(algorithm.policy.preprocess)
        try:
            fresh = supply.start(algorithm.policy, algorithm.compile_update, self.own_seed(TRAINING), saved)
        except TrainingError as error:
            raise self._locate(error, supply) from error
        self._started, self._saved = True, None
        if clock.ranks.rank:  # Until now all ranks drew alike, for the same first weights.
            seed_globals(self.own_seed(GLOBALS))
        if saved is not None and fresh.any() and clock.env_steps and not clock.over:
            notices.warning(
                f"{fresh.sum()} of {self.num_envs} environments could not be restored mid-episode and begin "
                "new episodes, so this run will differ from an uninterrupted one."
            )

    def _locate(self, error: TrainingError, supply: Supply) -> TrainingError:
        rank = f"On rank {self.clock.ranks.rank}: " if self.clock.ranks.size > 1 else ""
        if isinstance(error, RunnerLost):
            return RunnerLost(f"{rank}{error}")
        source = f"The environment {self.source.name}" if isinstance(error, EnvironmentFault) else "Acting"
        return TrainingError(
            f"{rank}{source} failed at step {self.clock.env_steps + supply.steps_taken:,}: {error}."
        )

    def rounds(self) -> Iterator[Round]:
        for updates in round_sizes(self.clock.updates, self.clock.pretrain_updates):
            self._restore_randomness()
            yield Round(None, self.prefill, updates)
        try:
            while not self.clock.over:
                yield self.next_round()
        except RunnerLost as error:
            # The loop ends as usual, and saves while the ranks are still in touch. `teardown` raises.
            assert self.trainer is not None and isinstance(self.supply, RunnerPool)
            self.supply.lost, self.trainer.should_stop = error, True

    def next_round(self) -> Round:
        assert self.supply is not None
        self._restore_randomness()
        clock, before = self.clock, self.clock.env_steps
        with clock.timing("collect"):
            batch = self._collect(self.supply)
            if self.replay is not None and batch.rollout is not None:
                if (begun := batch.rollout.first.numpy()[0]).any():
                    # A replaced runner or a failed restore abandons episodes without ending them.
                    self.replay.cut(np.flatnonzero(begun))
                self.replay.extend(batch.rollout)
        if self.prefill is not None and isinstance(self.replay, Replay):
            batch.replay = Prefilled(self.replay, self.prefill, self.options["prefill_share"])
        self._meter.add(self.supply.metrics)
        clock.env_steps += batch.steps
        batch.earning_steps = max(clock.env_steps - max(before, self._emptied_at + self.warmup_steps), 0)
        return batch

    def _collect(self, supply: Supply) -> Round:
        """This rank's rollout, with what all ranks did. If any failed, all raise its error."""
        ranks = self.clock.ranks
        random_steps = math.ceil(
            max(self.warmup_steps - self.clock.env_steps, 0) / (self.num_envs * ranks.size)
        )
        try:
            rollout = supply.collect(self.rollout_steps, self.rollout_episodes, random_steps)
        except TrainingError as error:
            located = self._locate(error, supply)
            ranks.gather(located)
            raise located from error
        if self.reward_clip:
            rollout.reward.clamp_(-self.reward_clip, self.reward_clip)
        batch = Round(rollout, self.replay)
        offset = ranks.rank * self.num_envs
        episodes = [replace(e, env=e.env + offset) for e in rollout.episodes] if offset else rollout.episodes
        # In numpy: waking torch for two sums is a hundredth of a one-step round.
        totals = int(rollout.valid.numpy().sum()), float(rollout.reward.numpy().sum())
        for news in ranks.gather((*totals, episodes)):
            if isinstance(news, TrainingError):
                raise news
            batch.steps += news[0]
            batch.total_reward += news[1]
            batch.episodes += news[2]
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._weights_only:
            return {}
        supply = self.supply
        own = {
            "collector": supply.snapshot() if supply is not None and self._started else self._saved,
            "replay": None if self.replay is None else self.replay.state_dict(),
            "prefill": None if self.prefill is None else self.prefill.state_dict(),
            "rng": self._randomness(),
        }
        return {
            "seed": self.seed,
            "clock": self.clock.state_dict(),
            "tasks": self.task_mix and self.task_mix.describe(),
            "runners": self.runners.count,
            "emptied_at": self._emptied_at,
            "ranks": self.clock.ranks.gather_at_first(own),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ranks = self.clock.ranks
        if (was := (len(state_dict["ranks"]), state_dict["runners"])) != (ranks.size, self.runners.count):
            raise ConfigError(
                f"The run has {was[0]} learner rank(s) and {was[1]} runner(s), and cannot resume with "
                f"{ranks.size} and {self.runners.count}. Start a new run; --init_from keeps the weights."
            )
        self.seed, own = state_dict["seed"], state_dict["ranks"][ranks.rank]
        self.clock.load_state_dict(state_dict["clock"])
        self._emptied_at = state_dict["emptied_at"]
        self._saved, self._saved_rng = own["collector"], own["rng"]
        if self.supply is not None:
            self.supply.tasks = self.task_mix = state_dict["tasks"] and TaskMix.from_description(
                state_dict["tasks"]
            )
        if self.replay is not None:
            self.replay.load_state_dict(own["replay"])
        if self.prefill is not None:
            self.prefill.load_state_dict(own["prefill"])

    def teardown(self, stage: str) -> None:
        supply, started, self.supply, self._started = self.supply, self._started, None, False
        if supply is not None:
            try:
                if started and stage == "fit":
                    self._saved = supply.snapshot()  # For a save after `fit`.
            finally:
                supply.close()
            if stage == "fit" and isinstance(supply, RunnerPool) and supply.lost and not self.clock.over:
                raise supply.lost

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("exception")  # Lightning skips it after an error.
