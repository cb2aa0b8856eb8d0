"""Training through a sequence of tasks."""

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.evaluation import find_evaluation
from lightning_rl.callbacks.solved import SolvedAt
from lightning_rl.core.batches import Observation, Rollout, Round
from lightning_rl.envs.seeding import IMPORTANCE
from lightning_rl.errors import ConfigError, at_least, idle, notices, one_of
from lightning_rl.evaluation.evaluator import Evaluator, copies_for
from lightning_rl.features.tasks.consolidation import Consolidation
from lightning_rl.features.tasks.score_matrix import write_matrix
from lightning_rl.features.tasks.scores import sequence_metrics
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.pictures import dispensable

Method = Literal["finetune", "ewc", "dm"]
STRENGTHS = {"ewc": 100.0, "dm": 0.1}
#: Of each wave of episodes, so that long or large ones fit in memory.
MAX_STATES = 10_000


class TaskSequence(Callback):
    """Trains on the datamodule's tasks in order, moving on when one is solved or its steps are spent.

    `SolvedAt` judges the present task. The last one goes on until it is solved or the run's budget ends.

    Args:
        method: Plain `finetune`; or hold the policy near what earlier tasks needed, by elastic weight
            consolidation (`ewc`) or direct minimisation (`dm`).
        strength: The penalty's weight λ. Default: 100 for `ewc`, 0.1 for `dm`.
        steps_per_task: The budget of a task with no `steps`. Default: an equal share of what is left.
        episodes: Played on a finished task to find which weights matter to it.
        reset_critic: Give each task a new critic.
        keep_replay: Keep earlier tasks' experience in the replay, and so go on learning from it.
    """

    fixed_options = frozenset({"method"})

    def __init__(
        self,
        method: Method = "finetune",
        strength: float | None = None,
        steps_per_task: int | None = None,
        episodes: int = 100,
        reset_critic: bool = False,
        keep_replay: bool = False,
    ) -> None:
        one_of(("finetune", *STRENGTHS), "continual", method=method)
        at_least(0, "continual", strength=strength)
        at_least(1, "continual", steps_per_task=steps_per_task, episodes=episodes)
        if strength is not None and method not in STRENGTHS:
            raise ConfigError("--continual.strength needs --continual.method ewc or dm.")
        if method not in STRENGTHS:
            idle(TaskSequence, "continual", "without --continual.method ewc or dm", episodes=episodes)
        self.method, self.strength, self.steps_per_task = method, strength, steps_per_task
        self.episodes, self.reset_critic, self.keep_replay = episodes, reset_critic, keep_replay

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._tasks, name = trainer.datamodule.claim_tasks("--continual.method"), type(pl_module).__name__
        if (evaluation := find_evaluation(trainer)) is None:
            raise ConfigError("TaskSequence needs an Evaluation callback, to score every task after each.")
        if self.reset_critic and not hasattr(pl_module, "reset_critic"):
            raise ConfigError(f"--continual.reset_critic works with PPO and SAC, not with {name}.")
        replay = pl_module.needs.replay
        if self.keep_replay and replay is None:
            raise ConfigError(f"--continual.keep_replay needs replay, and {name} has none.")
        self._evaluation = evaluation
        self._solved = next((other for other in trainer.callbacks if isinstance(other, SolvedAt)), None)
        self._penalty = None
        if self.method != "finetune":
            strength = STRENGTHS[self.method] if self.strength is None else self.strength
            self._penalty = Consolidation(self.method, strength, len(self._tasks) - 1)
            pl_module.extensions[self.method] = self._penalty
        #: The step at which each task so far began.
        self._starts = [0]
        #: Every task's score by step, from each evaluation.
        self._scores: dict[int, list[float]] = {}

    @property
    def task(self) -> int:
        """The place of the task in training."""
        return len(self._starts) - 1

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Only now, so that an algorithm that the penalty refuses is told that first.
        if not self.keep_replay and (replay := pl_module.needs.replay) is not None and replay.length:
            name = type(pl_module).__name__
            raise ConfigError(f"{name} cannot go on from an empty replay. Pass --continual.keep_replay true.")
        self._turn(trainer)

    def _turn(self, trainer: Any) -> None:
        weights = [float(task == self.task) for task in range(len(self._tasks))]
        trainer.datamodule.set_tasks(weights=weights, abandon=True)
        if self._solved is not None:
            self._solved.follow(self.task)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._scores:
            self._evaluation.evaluate(pl_module)
            self._scores[0] = self._evaluation.scores

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Round, *args: Any
    ) -> None:
        clock, task = pl_module.clock, self._tasks[self.task]
        spent, last = clock.env_steps - self._starts[-1], self.task == len(self._tasks) - 1
        pl_module.meter.add({"continual/task": self.task})
        if self._penalty is not None:
            with torch.no_grad():
                penalty = self._penalty.penalty(list(pl_module.policy.parameters()))
            pl_module.meter.add({"loss/penalty": 0.0 if penalty is None else penalty.item()})
        if passed := self._solved is not None and self._solved.passes(pl_module, batch):
            pl_module.report({f"task/{task.name}/steps_to_solve": spent})
            if last:
                clock.solved_at_step, trainer.should_stop = clock.env_steps, True
        budget = (
            task.steps
            or self.steps_per_task
            or (clock.budget - self._starts[-1]) // (len(self._tasks) - self.task)
        )
        moving = not last and (passed or spent >= budget)
        self._evaluation.poll(pl_module)
        if moving or clock.over:
            self._evaluation.evaluate(pl_module)
        self._scores |= {result.step: result.scores for result in self._evaluation.results}
        if moving or clock.over:
            self._report(pl_module)
        if clock.over and not last:
            notices.warning(
                f"The budget ended in task {task.name}, so the tasks after it were never trained."
            )
        if moving:
            self._move_on(trainer, pl_module)

    def _report(self, algorithm: Any) -> None:
        clock = algorithm.clock
        matrix = [self._scores[step] for step in (*self._starts, clock.env_steps)]
        algorithm.report({f"continual/{name}": value for name, value in sequence_metrics(matrix).items()})
        if clock.ranks.rank == 0:
            folder = RunFolder(algorithm.trainer.default_root_dir).artifacts / "continual"
            with clock.timing("log"), dispensable("the tasks' scores"):  # They are among the metrics too.
                write_matrix(folder, [task.name for task in self._tasks], self._scores, self._starts)

    def _move_on(self, trainer: Any, algorithm: Any) -> None:
        if self._penalty is not None:
            with algorithm.clock.timing("evaluate"):
                self._penalty.consolidate(
                    algorithm, self.task, self._visit(trainer.datamodule, algorithm.policy)
                )
        if self.reset_critic:
            algorithm.reset_critic()
        if not self.keep_replay:
            trainer.datamodule.empty_replay()
        self._starts.append(algorithm.clock.env_steps)
        self._turn(trainer)

    def _visit(self, data: Any, policy: Any) -> Observation:
        """Stacked states that the policy meets in the present task."""
        seen, seed = [], data.own_seed(IMPORTANCE, self.task)
        generator = torch.Generator().manual_seed(seed)

        def keep(wave: Rollout) -> None:
            obs, _ = policy.stack_rollout(wave.to(policy.device))
            chosen = torch.randperm(wave.reward.numel(), generator=generator)[:MAX_STATES]
            seen.append({name: part.flatten(0, 1)[chosen] for name, part in obs.items()})

        evaluator = Evaluator(policy, data.source, copies_for(self.episodes, data.source, data.num_envs))
        evaluator.mixes = [evaluator.mixes[self.task]]
        try:
            evaluator.play(self.episodes, seed, False, self._evaluation.max_steps, keep=keep)
        finally:
            evaluator.close()
        return {name: torch.cat([part[name] for part in seen]) for name in seen[0]}

    def state_dict(self) -> dict[str, Any]:
        kept = {} if self._penalty is None else dict(self._penalty.named_buffers())
        return {"starts": list(self._starts), "scores": dict(self._scores), "penalty": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._starts, self._scores = list(state_dict["starts"]), dict(state_dict["scores"])
        for name, buffer in self._penalty.named_buffers() if self._penalty else ():
            buffer.copy_(state_dict["penalty"][name])
