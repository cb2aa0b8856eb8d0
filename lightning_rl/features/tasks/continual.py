"""Training through a sequence of tasks."""

from typing import Annotated, Any, Literal, Protocol, cast, runtime_checkable

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Count, NonNegative, Requires, UsedWith
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout, Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.collect.whole_episodes import Play
from lightning_rl.data.online import EnvDataModule, collecting
from lightning_rl.envs.seeding import IMPORTANCE
from lightning_rl.errors import ConfigError, notices
from lightning_rl.evaluation.playing import collector_for, play_tasks
from lightning_rl.features.tasks.consolidation import Consolidation
from lightning_rl.features.tasks.score_matrix import write_matrix
from lightning_rl.features.tasks.scores import sequence_metrics
from lightning_rl.functional.tensors import Observation, each
from lightning_rl.runs.pictures import drawing

Method = Literal["finetune", "ewc", "dm"]
OPTION = "--continual.method"
STRENGTHS = {"ewc": 100.0, "dm": 0.1}
#: Of each wave of episodes, so that long or large ones fit in memory.
MAX_STATES = 10_000


@runtime_checkable
class ResetsCritic(Protocol):
    def reset_critic(self) -> None: ...


class TaskSequence(RunCallback):
    """Continual learning: trains on the tasks in order, and moves on when one is solved or out of steps.

    The options under --solved decide whether the current task is solved. The last task goes on until it is
    solved or the run's budget ends.

    Args:
        method: How earlier tasks are protected. `finetune` does nothing for them. `ewc` (elastic weight
            consolidation) and `dm` (direct minimisation) penalise changes to the policy's weights that
            mattered to them, by a squared and an absolute difference.
        strength: The weight λ of the penalty, which needs tuning. Default: 100 for `ewc`, 0.1 for `dm`.
        steps_per_task: The budget of a task that has no `steps` of its own. Default: an equal share of the
            steps that are left.
        episodes: The number of episodes that are played on a finished task, to find which weights matter to
            it.
        reset_critic: Give each task a new critic with fresh optimiser state, in PPO and in SAC and its
            variants. The critic is never penalised.
        keep_replay: Keep the experience of earlier tasks in the replay buffer, and so rehearse them.
            Otherwise it is emptied, and updates wait for as many steps as the warm-up took. DreamerV3 needs
            this on.
    """

    fixed_options = frozenset({"method"})

    def __init__(
        self,
        method: Method = "finetune",
        strength: Annotated[NonNegative | None, Requires("method", *STRENGTHS)] = None,
        steps_per_task: Count | None = None,
        episodes: Annotated[Count, UsedWith("method", *STRENGTHS)] = 100,
        reset_critic: bool = False,
        keep_replay: bool = False,
    ) -> None:
        self.take_options(TaskSequence, "continual", locals())
        self.method, self.strength, self.steps_per_task = method, strength, steps_per_task
        self.episodes, self.reset_critic, self.keep_replay = episodes, reset_critic, keep_replay

    def join(self, run: Run) -> None:
        self._tasks, name = collecting(run, OPTION).claim_tasks(OPTION), type(run.algorithm).__name__
        run.add_ons.add("continual")
        if self.reset_critic and not isinstance(run.algorithm, ResetsCritic):
            raise ConfigError(f"--continual.reset_critic works with PPO and SAC's family, not with {name}.")
        replay = run.algorithm.needs.replay
        if self.keep_replay and replay is None:
            raise ConfigError(f"--continual.keep_replay needs replay, and {name} has none.")
        self._penalty = None
        if self.method != "finetune":
            strength = STRENGTHS[self.method] if self.strength is None else self.strength
            self._penalty = Consolidation(self.method, strength, len(self._tasks) - 1)
            run.algorithm.extensions[self.method] = self._penalty
        #: The step at which each task so far began.
        self._starts = [0]
        #: Every task's score by step, from each evaluation.
        self._scores: dict[int, list[float]] = {}
        run.evaluated.subscribe(lambda result: self._scores.update({result.step: result.scores}))

    @property
    def task(self) -> int:
        """The place of the task in training."""
        return len(self._starts) - 1

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        if run.evaluation is None:
            raise ConfigError("TaskSequence needs an Evaluation callback, to score every task after each.")
        self._evaluation = run.evaluation
        # Only now, so that an algorithm that the penalty refuses is told that first.
        if not self.keep_replay and (replay := run.algorithm.needs.replay) is not None and replay.length:
            name = type(run.algorithm).__name__
            raise ConfigError(f"{name} cannot go on from an empty replay. Pass --continual.keep_replay true.")
        self._turn(run)

    def _turn(self, run: Run) -> None:
        weights = [float(task == self.task) for task in range(len(self._tasks))]
        collecting(run, OPTION).set_tasks(weights=weights, abandon=True)
        if run.criterion is not None:
            run.criterion.follow(self.task)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._scores:
            self._scores[0] = self._evaluation.evaluate(run_of(trainer)).scores

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        clock, task = run.clock, self._tasks[self.task]
        spent, last = clock.env_steps - self._starts[-1], self.task == len(self._tasks) - 1
        run.algorithm.meter.add({"continual/task": self.task})
        if self._penalty is not None:
            with torch.no_grad():
                penalty = self._penalty.penalty(list(run.algorithm.policy.parameters()))
            run.algorithm.meter.add({"loss/penalty": 0.0 if penalty is None else penalty.item()})
        if passed := run.criterion is not None and run.criterion.passes(run, batch):
            run.algorithm.report({f"task/{task.name}/steps_to_solve": spent})
            if last:
                clock.solved_at_step, trainer.should_stop = clock.env_steps, True
        budget = (
            task.steps
            or self.steps_per_task
            or (clock.budget - self._starts[-1]) // (len(self._tasks) - self.task)
        )
        moving = not last and (passed or spent >= budget)
        self._evaluation.poll(run)
        if moving or clock.over:
            self._evaluation.evaluate(run)
            self._report(run.algorithm)
        if clock.over and not last:
            notices.warning(
                f"The budget ended in task {task.name}, so the tasks after it were never trained."
            )
        if moving:
            self._move_on(run)

    def _report(self, algorithm: Algorithm) -> None:
        clock = algorithm.clock
        matrix = [self._scores[step] for step in (*self._starts, clock.env_steps)]
        algorithm.report({f"continual/{name}": value for name, value in sequence_metrics(matrix).items()})
        if clock.ranks.rank == 0:
            with clock.timing("log"), drawing(algorithm, "continual", "the tasks' scores") as folder:
                write_matrix(folder, [task.name for task in self._tasks], self._scores, self._starts)

    def _move_on(self, run: Run) -> None:
        algorithm, data = run.algorithm, collecting(run, OPTION)
        if self._penalty is not None:
            with algorithm.clock.timing("evaluate"):
                self._penalty.consolidate(algorithm, self.task, self._visit(run, data))
        if self.reset_critic:
            cast(ResetsCritic, algorithm).reset_critic()
        if not self.keep_replay:
            data.empty_replay()
        self._starts.append(algorithm.clock.env_steps)
        self._turn(run)

    def _visit(self, run: Run, data: EnvDataModule) -> Observation:
        """Stacked states that the policy meets in the present task."""
        policy, seen, seed = run.algorithm.policy, [], data.own_seed(IMPORTANCE, self.task)
        generator = torch.Generator().manual_seed(seed)

        def keep(wave: Rollout) -> None:
            obs, _ = policy.stack_rollout(wave.to(policy.device))
            chosen = torch.randperm(wave.reward.numel(), generator=generator)[:MAX_STATES]
            seen.append({name: part.flatten(0, 1)[chosen] for name, part in obs.items()})

        play = Play(self.episodes, seed, False, self._evaluation.max_steps)
        with collector_for(run, self.episodes) as collector:
            play_tasks(collector, play, [data.source.each_task()[self.task]], keep=keep)
        return each(lambda *parts: torch.cat(parts), *seen)

    def state_dict(self) -> dict[str, Any]:
        kept = {} if self._penalty is None else dict(self._penalty.named_buffers())
        return {"starts": list(self._starts), "scores": dict(self._scores), "penalty": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._starts, self._scores = list(state_dict["starts"]), dict(state_dict["scores"])
        for name, buffer in self._penalty.named_buffers() if self._penalty else ():
            buffer.copy_(state_dict["penalty"][name])
