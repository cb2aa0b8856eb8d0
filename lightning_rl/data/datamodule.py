"""The datamodule of online training."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torchrl.checkpoint import GlobalRNGState

from lightning_rl.core.batches import Needs, Round
from lightning_rl.core.clock import Clock
from lightning_rl.data.collector import RolloutCollector
from lightning_rl.data.randomness import restore_globals, seed_globals
from lightning_rl.data.replay import Replay
from lightning_rl.data.torchrl_envs import open_collector, spaces_of
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.source import EnvSource, Vectorization
from lightning_rl.errors import ConfigError, TrainingError, at_least, between, notices, one_of, positive
from lightning_rl.imports import plain

# Lightning 2.6 trips this warning of torch's on every dataloader; users can do nothing about it.
warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec", module="lightning")

# Streams of the run's seed.
TRAINING, REPLAY, EVALUATION = range(3)


class EnvDataModule(LightningDataModule):
    """Collects one round of experience per Lightning batch, and alone counts environment steps.

    Options left unset take the algorithm's defaults.

    Args:
        env: A Gymnasium id (also `module:Id`), or a factory or its import path (also `file.py:name`).
        num_envs: Copies of the environment.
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
    """

    #: The options that a resumed run may change.
    adjustable_options = frozenset({"rollout_steps", "rollout_episodes", "warmup_steps", "buffer_device"})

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
    ) -> None:
        # Not `save_hyperparameters`, which would put a factory in the checkpoint as a pickle.
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        counts = ("num_envs", "seed", "rollout_steps", "rollout_episodes", "warmup_steps", "buffer_size")
        self.options = plain(options) | {name: _whole(name, options[name]) for name in counts}
        at_least(1, "", steps=steps)
        between(0, 2**32 - 1, "", seed=seed)
        at_least(1, "data", num_envs=num_envs, buffer_size=buffer_size)
        at_least(1, "data", rollout_steps=rollout_steps, rollout_episodes=rollout_episodes)
        at_least(0, "data", warmup_steps=warmup_steps)
        positive("data", reward_clip=reward_clip)
        one_of(("cpu", "model"), "data", buffer_device=buffer_device)
        if rollout_steps and rollout_episodes:
            raise ConfigError("Set --data.rollout_steps or --data.rollout_episodes, and the other to null.")
        self.source = EnvSource(
            env,
            env_kwargs or {},
            wrappers,
            vectorization,
            action_repeat,
            time_limit,
            time_limit_jitter,
            action_masks,
        )
        self.clock = Clock(int(steps))
        self.rollout_episodes, self.reward_clip = self.options["rollout_episodes"] or 0, reward_clip
        self.replay: Replay | None = None
        self.collector: RolloutCollector | None = None
        self._envs: Any = None
        self._saved: dict[str, Any] | None = None
        self._saved_rng: dict[str, Any] | None = None

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        algorithm: Any = self.trainer.lightning_module
        options, needs = self.options, algorithm.needs
        self._check_pairing(algorithm, needs)
        self.clock, self._saved, self._saved_rng = Clock(self.clock.budget), None, None
        self.seed: int = int(torch.randint(2**31, ())) if options["seed"] is None else options["seed"]
        seed_globals(self.seed)
        self._envs = self.source.open(options["num_envs"] or needs.num_envs)
        self.spaces = spaces_of(self._envs, self.source.action_masks)
        self.num_envs: int = (
            self._envs.num_envs if isinstance(self._envs, EnvBatch) else self._envs.batch_size[0]
        )
        if options["num_envs"] not in (None, self.num_envs):
            raise ConfigError(
                f"--data.num_envs is {options['num_envs']}, but {self.source.name} has {self.num_envs}."
            )
        for remark in self.spaces.remarks():
            notices.warning(remark)
        default_steps = 0 if self.rollout_episodes else math.ceil(needs.round_steps / self.num_envs)
        self.rollout_steps: int = options["rollout_steps"] or default_steps
        self.warmup_steps, self.replay = 0, None
        if needs.replay is not None:
            warmup, device = options["warmup_steps"], self.trainer.strategy.root_device
            self.warmup_steps = needs.replay.warmup_steps if warmup is None else warmup
            if self.warmup_steps >= self.clock.budget:
                notices.warning(
                    f"The warm-up takes {self.warmup_steps:,} steps, so this run makes no updates."
                )
            self.replay = Replay(
                self.spaces,
                needs.replay,
                options["buffer_size"],
                self.num_envs,
                algorithm.frame_stack,
                derive_seed(self.seed, REPLAY),
                device if options["buffer_device"] == "model" else None,
                batch_device=device,
            )
        # Again, so that the networks do not depend on what making the environments drew.
        seed_globals(self.seed)

    def _check_pairing(self, algorithm: Any, needs: Needs) -> None:
        given = [name for name in ("warmup_steps", "buffer_size") if self.options[name]]
        if self.options["buffer_device"] != "cpu":
            given.append("buffer_device")
        if given and needs.replay is None:
            raise ConfigError(f"--data.{given[0]} needs replay, and {type(algorithm).__name__} has none.")
        if self.rollout_episodes and algorithm.compile_update and needs.replay is None:
            raise ConfigError("--model.compile needs rollouts of one size: use --data.rollout_steps.")

    def train_dataloader(self) -> "Rounds":
        # Only now are the weights loaded and on their device.
        assert self.trainer is not None
        if self.collector is None:
            algorithm: Any = self.trainer.lightning_module
            self.collector = open_collector(self._envs, algorithm.policy, algorithm.compile_update)
            try:
                self._start(self.collector)
            except TrainingError as error:
                raise self._locate(error) from error
        return Rounds(self)

    def _start(self, collector: RolloutCollector) -> None:
        saved, self._saved = self._saved, None
        if saved is None:
            collector.begin(derive_seed(self.seed, TRAINING))
            return
        cut = np.flatnonzero(collector.restore(saved))
        if cut.size and self.clock.env_steps and not self.clock.over:
            notices.warning(
                f"{cut.size} of {self.num_envs} environments could not be restored mid-episode and begin new "
                "episodes, so this run will differ from an uninterrupted one."
            )
        if self.replay is not None:
            self.replay.cut(cut)

    def _locate(self, error: TrainingError) -> TrainingError:
        source = f"The environment {self.source.name}" if isinstance(error, EnvironmentFault) else "Acting"
        step = self.clock.env_steps + (self.collector.steps_taken if self.collector is not None else 0)
        return TrainingError(f"{source} failed at step {step:,}: {error}.")

    def next_round(self) -> Round:
        assert self.collector is not None
        if self._saved_rng is not None:
            # Last of all, since restoring simulators and starting callbacks may draw numbers.
            restore_globals(self._saved_rng)
            self._saved_rng = None
        clock, before = self.clock, self.clock.env_steps
        with clock.timing("collect"):
            random_steps = math.ceil(max(self.warmup_steps - before, 0) / self.num_envs)
            try:
                rollout = self.collector.collect(self.rollout_steps, self.rollout_episodes, random_steps)
            except TrainingError as error:
                raise self._locate(error) from error
            if self.reward_clip:
                rollout.reward.clamp_(-self.reward_clip, self.reward_clip)
            if self.replay is not None:
                self.replay.extend(rollout)
        clock.env_steps += rollout.steps
        return Round(rollout, self.replay, max(clock.env_steps - max(before, self.warmup_steps), 0))

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "clock": self.clock.state_dict(),
            "collector": self.collector.snapshot() if self.collector is not None else self._saved,
            "replay": None if self.replay is None else self.replay.state_dict(),
            "rng": self._saved_rng or GlobalRNGState().state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]
        self.clock.load_state_dict(state_dict["clock"])
        self._saved, self._saved_rng = state_dict["collector"], state_dict["rng"]
        if self.replay is not None:
            self.replay.load_state_dict(state_dict["replay"])

    def teardown(self, stage: str) -> None:
        collector, envs, self.collector, self._envs = self.collector, self._envs, None, None
        if collector is not None:
            self._saved = collector.snapshot() if stage == "fit" else None  # For a save after `fit`.
            collector.shutdown(close_env=False)
        if envs is not None:
            envs.close(**({} if isinstance(envs, EnvBatch) else {"raise_if_closed": False}))

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("exception")  # Lightning skips it after an error.


def _whole(name: str, value: float | None) -> int | None:
    """From Python, counts are often written as `1e4`."""
    if value is not None and not float(value).is_integer():
        raise ConfigError(f"--data.{name} must be a whole number, but is {value}.")
    return None if value is None else int(value)


class Rounds:
    """The train dataloader. It has a length because Lightning prefetches from a loader without one, which
    would collect each round with the weights from before the previous update.
    """

    def __init__(self, data: EnvDataModule) -> None:
        self.data = data
        left = 0 if data.clock.over else data.clock.budget - data.clock.env_steps
        # An upper bound where rounds vary: a vector environment can spend every other step on resets.
        regular = data.rollout_steps and getattr(data._envs, "steps_every_copy", True)
        self._length = math.ceil(left / (data.rollout_steps * data.num_envs)) if regular else 2 * left

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Round]:
        while not self.data.clock.over:
            yield self.data.next_round()
