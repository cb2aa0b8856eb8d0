"""The datamodule of online training."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch

from lightning_rl.config.schema import MAX_ROWS, Count, Finite, Positive, Proportion, Whole, at_most
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import ReplayNeeds, Rollout, Round
from lightning_rl.core.memory import Part
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run, Sharing
from lightning_rl.data.agents.refusals import check_agents, check_extensions
from lightning_rl.data.agents.roster import Roster, enlist
from lightning_rl.data.collect.collector import BYTES_PER_STEP, Collector
from lightning_rl.data.collect.runners import RunnerPool, Runners
from lightning_rl.data.datasets.prefill import Prefilled, open_prefill
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.pairing import check_online, collects_nothing, refuse_extensions
from lightning_rl.data.replay.saving import ReplaySaver, unshelve
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.data.replay.shelf import Shelf
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.data.rounds import RoundDataModule, Rounds, Seed, round_sizes
from lightning_rl.data.task_setting import TaskSetting
from lightning_rl.envs.adapters.opening import as_batch, is_single, learners_spaces, open_batch, opened
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.envs.seeding import DATASET, GLOBALS, REPLAY, TRAINING, seed_globals
from lightning_rl.envs.source import Autoreset, Vectorization
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, RunnerLost, TrainingError, notice_once, notices, one_agent_only
from lightning_rl.runs.folder import RunFolder
from lightning_rl.spaces import Spaces

#: The fewest steps of a simulator's round, by default: enough for advantages, or to share its read-backs.
SIMULATOR_STEPS, SIMULATOR_REPLAY_STEPS = 24, 4


class EnvDataModule(TaskSetting, RoundDataModule):
    """Collects experience from an environment, one rollout for each Lightning batch.

    It also holds the replay buffer and counts the environment steps.

    Args:
        env: The environment: a Gymnasium id, `module:Id` to import the module that registers it, or a class
            or function that makes it. Name those by an import path, as in `my_envs:Arm` or `envs/arm.py:Arm`.
            On the command line, a preset or the first task may supply it.
        num_envs: The number of copies of the environment on each learner rank. Runners divide them among
            themselves. Default: the algorithm's, or 1 with `lifelong`.
        steps: The budget in environment steps. The last round is finished, so a run can end a little later.
        seed: The seed of the networks, environments, replay buffer and evaluation. Default: drawn from
            torch's generator.
        env_kwargs: Keyword arguments for the environment. On the command line, `--data.env_kwargs.KEY VALUE`
            sets one. Default: none.
        wrappers: Wrappers to apply, innermost first. Each is an import path, or `{path: arguments}`.
        vectorization: How the copies are stepped. `in_process` steps them one after another, and `subprocess`
            in a process each, which pays when a step takes a millisecond or more. `native` uses the
            environment's own vector form and `envpool` uses EnvPool's; with those two, a run does not resume
            exactly.
        rollout_steps: The number of steps that each copy takes in a round. Default: the algorithm's steps per
            round, divided among the copies; for a batched simulator at least 24, or 4 with a replay buffer.
        rollout_episodes: End a round when this many episodes have ended, instead of after `rollout_steps`.
            With one copy, a round is then whole episodes; with more, unfinished ones go on in the next round.
            Default: off.
        warmup_steps: The number of steps with random actions before updates from the replay buffer begin.
            Default: the algorithm's, or 0 with `prefill`.
        buffer_size: The capacity of the replay buffer, in steps. Default: the algorithm's, usually a million,
            or what fits in 2 GiB if that is less.
        buffer_device: Whether the replay buffer is in main memory or on the model's device. With `cpu`, that
            of a batched simulator stays on the simulator's device.
        action_repeat: Repeat each action for this many frames of the environment, up to 100,000, and sum
            their rewards. They count as one step.
        time_limit: Truncate episodes after this many frames. It replaces the limit of a registered id, but
            not one that a factory applies. Default: the environment's own limit.
        time_limit_jitter: Vary each training episode's limit at random by up to this fraction, as in 0.1. It
            needs `time_limit`.
        reward_clip: Learn from rewards that are clipped to plus or minus this. Logged returns stay unclipped.
            Default: no clipping.
        action_masks: Obey the environment's action mask, which is read from `action_mask` in the observation
            or in `info`, or from its `action_masks` method.
        tasks: A list of variants of the environment. Each is an id, or a mapping of the fields of a `Task`.
            Every task is evaluated, and each training episode draws one.
        task_id: Show the policy which task it is in. The observation becomes a Dict of `observation` and
            `task`, the task's index. It needs `tasks`.
        lifelong: Never reset the environment, and ignore its time limit. Each window of this many steps
            counts as an episode, for statistics and for changes of task. Default: ordinary episodes.
        prefill: A data set, in any form that --data.dataset takes, that is replayed together with the
            collected steps. Default: none.
        prefill_share: The fraction of each batch that comes from `prefill`. Default: every stored step is
            equally likely.
        pretrain_updates: The number of updates on `prefill` alone, before the first environment step. Step 0
            is evaluated after them. Default: 0.
        runners: A `Runners`, to collect in other processes. Default: collect in this process.
        raw_returns: Which rewards the logged returns sum: if true, those beneath all wrappers and transforms,
            and if false, those that the outermost one gives. Default: those beneath the wrappers that only
            serve learning, such as `NormalizeReward`.
        info_keys: Log the numbers in `info` whose keys match these patterns, as in `reward_*`. Nested keys
            are joined by a slash, as in `stats/*`.
        action_bounds: Keep continuous actions within plus or minus this number, or within `[low, high]`.
            Default: the action space's own bounds.
        autoreset: When a vector environment resets a copy whose episode has ended. Default: as it declares,
            or else as a trial with random actions shows.
        random_ages: Start a batched simulator's first episodes at random step counts, so that the copies do
            not all reach their time limit together.
        single_instance: Evaluate in the training environments, for a simulator that can be made only once in
            a process.
        columns: Which arrays or columns of the `prefill` file hold the observations, actions and so on, as
            for a data set in --data.dataset. Default: those with the usual names.
        agents: An `Agents`, which assigns policies to the agents of a PettingZoo environment. Default: agents
            with equal spaces share a policy.

    Attributes:
        spaces: The `kit.Spaces` of the environment, once `setup` has run.
    """

    adjustable_options = frozenset(
        {"rollout_steps", "rollout_episodes", "warmup_steps", "buffer_device", "prefill_share", "info_keys"}
        | {"single_instance", "autoreset"}
    )

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: Annotated[Count, at_most(MAX_ROWS)] | None = None,
        steps: Count = 100_000,
        seed: Seed | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        vectorization: Vectorization = "in_process",
        rollout_steps: Count | None = None,
        rollout_episodes: Count | None = None,
        warmup_steps: Whole | None = None,
        buffer_size: Count | None = None,
        buffer_device: Literal["cpu", "model"] = "cpu",
        action_repeat: int = 1,
        time_limit: int | None = None,
        time_limit_jitter: float = 0.0,
        reward_clip: Positive | None = None,
        action_masks: bool = True,
        tasks: Sequence[Any] = (),
        task_id: bool = False,
        lifelong: int | None = None,
        prefill: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        prefill_share: Proportion | None = None,
        pretrain_updates: Whole | None = None,
        runners: Runners | None = None,
        raw_returns: bool | None = None,
        info_keys: str | Sequence[str] = (),
        action_bounds: Positive | tuple[Finite, Finite] | None = None,
        autoreset: Autoreset | None = None,
        random_ages: bool = False,
        single_instance: bool = False,
        columns: dict[str, Any] | None = None,
        agents: Agents | None = None,
    ) -> None:
        super().__init__(EnvDataModule, arguments := dict(locals()), offline=False)
        if rollout_steps and rollout_episodes:
            raise ConfigError("Set --data.rollout_steps or --data.rollout_episodes, and the other to null.")
        if prefill is None and (pretrain_updates or prefill_share is not None):
            raise ConfigError(
                f"--data.{'pretrain_updates' if pretrain_updates else 'prefill_share'} needs --data.prefill."
            )
        if prefill is None and columns:
            raise ConfigError("--data.columns needs --data.dataset or --data.prefill.")
        self.source = self._make_source(arguments)
        self.rollout_episodes, self.reward_clip = self.options["rollout_episodes"] or 0, reward_clip
        self.replay: Replay | SequenceReplay | None = None
        self.collector: Collector | RunnerPool | None = None
        self.prefill: Sampler | None = None
        self._roster: Roster | None = None
        self._probed: EnvBatch | None = None
        self._prefill_name = prefill
        self._saved: dict[str, Any] | None = None
        self._saver = ReplaySaver()

    def probe_spaces(self) -> Spaces:
        with opened(self.source, 1) as envs:
            return learners_spaces(envs)[0]

    def wants_gpu(self, algorithm: Algorithm) -> bool:
        """A simulator is kept for `setup`, since a process may be able to make it only once."""
        seed_globals(self.options["seed"] or 0)
        if is_single(env := self.source.make(count := self._plan_shares(algorithm)[0])):
            count = 1
        envs = as_batch(self.source, env, count)
        if envs.resident:
            self._probed = envs
        else:
            envs.close()
        return (
            any(spaces.has_images for spaces in learners_spaces(envs))
            or torch.device(envs.device).type == "cuda"
        )

    def _plan_shares(self, algorithm: Algorithm) -> list[int]:
        count, usual = self.runners.count or 1, 1 if self.source.lifelong else algorithm.needs.num_envs
        return self.runners.share(self.options["num_envs"] or math.ceil(usual / count) * count)

    def setup(self, stage: str) -> None:
        if self._goes_on(stage):
            return
        self._saved, self._emptied_at, self.task_mix = None, 0, None
        self._begin_run(
            self, lambda algorithm, ranks: check_online(algorithm, self.options, self.runners, ranks)
        )
        self._begin_tasks()
        # Again, so that the networks do not depend on what making the environments drew.
        seed_globals(self.seed)

    def _read_spaces(self, like: Spaces | None) -> None:
        self._close()
        algorithm, count = self.current_run.algorithm, self.runners.count or 1
        options, needs, self.source = self.options, algorithm.needs, replace(self.source, like=like)
        self._shares = self._plan_shares(algorithm)
        probed, self._probed = self._probed, None
        self.envs = envs = probed or open_batch(self.source, self._shares[0], self._count_copies)
        if self.runners.count:  # They open their own, and these only say what those are like.
            envs.close()
            if torch.device(envs.device).type != "cpu":
                raise ConfigError(
                    "--runners.count would take a simulator's tensors off its device. Use ranks."
                )
        if self.source.random_ages and not envs.resident:
            notice_once("--data.random_ages has no effect without a batched simulator.")
        if envs.num_envs != self._shares[0]:  # The user's own batch keeps its size, in every runner.
            self._shares = [envs.num_envs] * count
        if envs.seating is not None:
            check_agents(algorithm, envs.seating, self.agents, options)
        self._roster = enlist(self.current_run, envs.seating, self.agents)
        self.spaces, self.num_envs = (
            learners_spaces(envs)[0].with_images(algorithm.images_option),
            sum(self._shares),
        )
        if options["num_envs"] not in (None, self.num_envs):
            raise ConfigError(
                f"--data.num_envs is {options['num_envs']}, but {self.source.name} has {self.num_envs}."
            )
        default_steps = 0 if self.rollout_episodes else math.ceil(needs.round_steps / self.num_envs)
        if envs.resident and default_steps:  # Among thousands of copies, the usual round would be one step.
            default_steps = max(
                default_steps, SIMULATOR_STEPS if needs.replay is None else SIMULATOR_REPLAY_STEPS
            )
        self.rollout_steps = options["rollout_steps"] or default_steps
        regular = envs.always_valid and not self.runners.count
        self.round_steps = regular * self.rollout_steps * self.num_envs * self.clock.ranks.size or 1
        self._count_rollouts(envs.spaces)
        self.warmup_steps, self.replay = 0, None
        if needs.replay is not None:
            self._open_replay(algorithm, needs.replay, self._device)

    def _count_copies(self, bytes_each: float) -> None:
        count = sum(self._shares)
        part = Part(count * bytes_each, f"{count:,} environments", "--data.num_envs")
        self.current_run.memory.add("environments", part)

    def _count_rollouts(self, spaces: Spaces) -> None:
        """Observations and their successors, as they come and stacked; and each step's own tensors."""
        steps, rounds = self.rollout_steps, 1 + self.runners.max_lag
        row = 4 * (spaces.frame_bytes + 4 * spaces.action_size + 8)
        size = rounds * steps * (self.num_envs * row + BYTES_PER_STEP)
        what = f"rollouts of {steps:,} steps in {self.num_envs:,} environments"
        self.current_run.memory.add("rollouts", Part(size, what, "--data.rollout_steps or --data.num_envs"))

    def _open_replay(self, algorithm: Algorithm, needs: ReplayNeeds, device: torch.device) -> None:
        options, warmup, usual = self.options, self.options["warmup_steps"], needs.warmup_steps
        if self._prefill_name is not None:
            seed, columns = self.own_seed(DATASET), options["columns"]
            self.prefill = open_prefill(
                self._prefill_name, self.source, self.spaces, algorithm, seed, device, columns
            )
            self.table, self.clock.pretrain_updates = self.prefill.table, options["pretrain_updates"] or 0
            usual = 0
        one_sequence_each = (needs.length or 0) * self.num_envs * self.clock.ranks.size
        warmup = usual if warmup is None else warmup
        if self.current_run.trial_rounds:
            warmup, self.clock.pretrain_updates = min(warmup, 100), min(self.clock.pretrain_updates, 1)
        self.warmup_steps = max(warmup, one_sequence_each)
        if self.warmup_steps >= self.clock.budget and self.current_run.fitting:
            notices.warning(f"The warm-up takes {self.warmup_steps:,} steps, so this run makes no updates.")
        self._new_replay = functools.partial(
            SequenceReplay if needs.length else Replay,
            self.spaces,
            needs,
            options["buffer_size"],
            self.num_envs * (self._roster.lead.size if self._roster else 1),
            algorithm.frame_stack,
            device=device
            if options["buffer_device"] == "model"
            else torch.device(cast(EnvBatch, self.envs).device),
            batch_device=device,
            memory=self.current_run.memory,
        )
        self.replay = self._new_replay(seed=self.own_seed(REPLAY))

    def add_wrapper(self, wrapper: Any) -> None:
        """Before collecting: open the environments again, in a wrapper that keeps their spaces."""
        self.source = replace(self.source, wrappers=[*self.source.wrappers, wrapper])
        self._read_spaces(self.source.like)

    def empty_replay(self) -> None:
        """Updates then wait for as many steps as the warm-up took."""
        if self.replay is not None:
            self._emptied_at = self.clock.env_steps
            self.replay = None  # First, so that there is memory for the next.
            self.replay = self._new_replay(seed=self.own_seed(REPLAY, self.clock.env_steps))

    def train_dataloader(self) -> Rounds:
        # Only now are the weights loaded and on their device.
        if self.collector is None:
            self._start(self.current_run.algorithm)
        # An upper bound where rounds vary: a vector environment can spend every other step on resets.
        exact = self.round_steps > 1 or (self.rollout_steps and self.envs and self.envs.always_valid)
        most = math.ceil(self._steps_in_epoch() / self.round_steps) * (1 if exact else 2)
        pretraining = round_sizes(self.clock.updates, self.clock.pretrain_updates)
        return Rounds(self.rounds, most + len(pretraining))

    def _start(self, algorithm: Algorithm) -> None:
        saved, clock = self._saved, self.clock
        if "continual" not in self.current_run.add_ons and any(task.steps for task in self.source.tasks):
            notices.warning("A task's `steps` has no effect without --continual.method.")
        if self.prefill is not None:
            refuse_extensions("--data.prefill", algorithm)
            if saved is None:
                for part in algorithm.perceptions():
                    self.prefill.measure(part.preprocess)
        if self._roster is not None:
            check_extensions(algorithm, self._roster.seating)
        assert self.envs is not None
        policy = self.current_run.player(training=True)
        if self.runners.count:
            self.collector = RunnerPool(self.source, self._shares, self.runners, algorithm, policy)
        else:
            self.collector = Collector(self.envs, policy, algorithm.compile_update)
        try:
            lost = self.collector.start(self.own_seed(TRAINING), self.task_mix, saved)
        except TrainingError as error:
            raise self._locate(error, 0) from error
        self._saved = None
        if clock.ranks.rank:  # Until now all ranks drew alike, for the same first weights.
            seed_globals(self.own_seed(GLOBALS))
        if saved is not None and lost and clock.env_steps and not clock.over:
            notices.warning(
                f"{lost} of {self.num_envs} environments could not be restored mid-episode and begin "
                "new episodes, so this run will differ from an uninterrupted one."
            )

    @contextmanager
    def _lent_envs(self) -> Iterator[EnvBatch]:
        """Training then goes on where it was, or, if they cannot be restored, in new episodes."""
        collector, envs = self.collector, cast(EnvBatch, self.envs)
        saved = None if collector is None or envs.not_restorable else collector.snapshot()
        yield envs
        if collector is not None:
            with own_randomness(seed := self.own_seed(TRAINING, self.clock.step)):
                collector.start(seed, self.task_mix, saved)

    def sharing(self) -> Sharing | None:
        if (
            self.envs is None
            or self.runners.count
            or not (self.envs.resident or self.options["single_instance"])
        ):
            return None
        return Sharing(self._lent_envs, self.options["single_instance"], self.envs.not_restorable is None)

    def _locate(self, error: TrainingError, steps_taken: int) -> TrainingError:
        rank = f"On rank {self.clock.ranks.rank}: " if self.clock.ranks.size > 1 else ""
        if isinstance(error, RunnerLost):
            return RunnerLost(f"{rank}{error}")
        source = f"The environment {self.source.name}" if isinstance(error, EnvironmentFault) else "Acting"
        return TrainingError(
            f"{rank}{source} failed at step {self.clock.env_steps + steps_taken:,}: {error}."
        )

    def rounds(self) -> Iterator[Round]:
        for updates in round_sizes(self.clock.updates, self.clock.pretrain_updates):
            self._restore_randomness()
            yield Round(None, self.prefill, updates)
        try:
            while not (self.clock.over or self.current_run.epoch_over):
                yield self.next_round()
        except RunnerLost as error:
            # The loop ends as usual, and saves while the ranks are still in touch. `teardown` raises.
            assert self.trainer is not None and isinstance(self.collector, RunnerPool)
            self.collector.lost, self.trainer.should_stop = error, True

    def next_round(self) -> Round:
        assert self.collector is not None
        self._restore_randomness()
        clock, before = self.clock, self.clock.env_steps
        with clock.timing("collect"):
            batch = self._collect(self.collector)
            clock.env_steps += batch.steps
            for own in () if self._roster is None else self._roster.share_out(batch):
                self._clip(own)
            if self.replay is not None and batch.rollout is not None:
                if (begun := batch.rollout.first.numpy(force=True)[0]).any():
                    # A replaced runner or a failed restore abandons episodes without ending them.
                    self.replay.cut(np.flatnonzero(begun))
                self.replay.extend(self.current_run.algorithm.to_store(batch.rollout))
        if self.prefill is not None and isinstance(self.replay, Replay):
            batch.replay = Prefilled(self.replay, self.prefill, self.options["prefill_share"])
        batch.earning_steps = max(clock.env_steps - max(before, self._emptied_at + self.warmup_steps), 0)
        # An agent that seldom acts may not have a sequence yet.
        if (
            self._roster
            and isinstance(self.replay, SequenceReplay)
            and clock.ranks.any(not self.replay.ready)
        ):
            batch.earning_steps = 0
        return batch

    def _clip(self, rollout: Rollout) -> None:
        if self.reward_clip:
            rollout.reward.clamp_(-self.reward_clip, self.reward_clip)

    def _collect(self, collector: Collector | RunnerPool) -> Round:
        """This rank's rollout, with what all ranks did. If any failed, all raise its error."""
        ranks = self.clock.ranks
        random_steps = math.ceil(
            max(self.warmup_steps - self.clock.env_steps, 0) / (self.num_envs * ranks.size)
        )
        try:
            collector.assign(self.task_mix)
            rollout = collector.collect(self.rollout_steps, self.rollout_episodes, random_steps)
        except TrainingError as error:
            located = self._locate(error, collector.steps_taken)
            ranks.gather(located)
            raise located from error
        self._clip(rollout)
        batch = Round(rollout, self.replay)
        offset = ranks.rank * self.num_envs
        episodes = [replace(e, env=e.env + offset) for e in rollout.episodes] if offset else rollout.episodes
        if self.envs is not None and self.envs.resident:
            totals = int(rollout.valid.sum()), float(rollout.reward.sum())
        else:  # Waking torch for two sums is a hundredth of a one-step round.
            totals = int(rollout.valid.numpy().sum()), float(rollout.reward.numpy().sum())
        self.current_run.algorithm.meter.add(
            {f"env/{name}": value for name, value in rollout.reports.items()}
        )
        for news in ranks.gather((*totals, episodes)):
            if isinstance(news, TrainingError):
                raise news
            batch.steps += news[0]
            batch.total_reward += news[1]
            batch.episodes += news[2]
        return batch

    def metrics(self) -> dict[str, float]:
        if self.replay is None:
            return {}
        size = len(self.replay)
        return super().metrics() | {"replay/size": size, "replay/fill": size / self.replay.capacity}

    def shelving(self, folder: Path) -> AbstractContextManager[Shelf | None]:
        """Within this, a checkpoint only names a large replay's segments, and the caller must write them."""
        return self._saver.shelving(self.replay, folder, self.clock.ranks)

    def state_dict(self) -> dict[str, Any]:
        if self._weights_only:
            return {}
        own = {
            "collector": self._saved if self.collector is None else self.collector.snapshot(),
            "replay": self._saver.state_of(self.replay),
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
        self.task_mix = state_dict["tasks"] and TaskMix.from_description(state_dict["tasks"])
        if self.replay is not None and "shelved" in own["replay"]:
            assert self.trainer is not None and self.trainer.ckpt_path is not None
            run = RunFolder(self.current_run.path)
            unshelve(self.replay, own["replay"], Path(self.trainer.ckpt_path), run, ranks)
        elif self.replay is not None:
            self.replay.load_state_dict(own["replay"])
        if self.prefill is not None:
            self.prefill.load_state_dict(own["prefill"])

    def teardown(self, stage: str) -> None:
        collector = self.collector
        try:
            if collector is not None:
                self._saved = collector.snapshot()  # For a save after `fit`.
        finally:
            self._close()
        if isinstance(collector, RunnerPool) and collector.lost and not self.clock.over:
            raise collector.lost

    def on_exception(self, exception: BaseException) -> None:
        self._close()  # Lightning skips `teardown` after an error.

    def _close(self) -> None:
        held = self.collector or (None if self.runners.count else self.envs)
        self.collector = self.envs = None
        if held is not None:
            held.close()


def collecting(run: Run, option: str) -> EnvDataModule:
    """For a part that needs the replay, or chooses what is collected. `option` is what turned it on."""
    if not isinstance(run.data, EnvDataModule):
        raise collects_nothing(option)
    if run.roster is not None:
        raise one_agent_only(option)
    return run.data
