"""Periodic evaluation."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.core.clock import Cadence, Clock
from lightning_rl.data.collect.episodes import by_task, mean_return, summarize
from lightning_rl.data.collect.messages import weights_of
from lightning_rl.envs.seeding import CONTEXT, EVALUATION
from lightning_rl.errors import (
    ConfigError,
    LightningRLError,
    TrainingError,
    at_least,
    idle,
    notices,
    one_of,
    suggest,
)
from lightning_rl.evaluation.evaluator import CUT, MAX_EPISODE_STEPS, copies_for, record_video
from lightning_rl.evaluation.jobs import Player, Trial
from lightning_rl.runs.folder import RunFolder

VIDEO_STEPS = 1000
HELD_OUT_LOSS = "holdout/loss"


class Result(NamedTuple):
    step: int
    #: The mean return; or with no environment, minus the held-out loss.
    score: float
    #: The mean return on each of the datamodule's tasks.
    scores: list[float]
    #: The algorithm's state at that step, if it may have moved on since.
    state: dict[str, Tensor] | None


class Evaluation(Callback):
    """Plays a frozen copy of the policy in environments of its own: at step 0, periodically and at the end.

    Offline, it also reports the losses on held-out data, and steps are updates.

    Args:
        every: Steps between evaluations. Default: a tenth of the budget. 0 turns them off.
        every_seconds: Seconds between evaluations.
        episodes: Episodes per evaluation and task, on seeds that are new each time.
        deterministic: Take the most likely action instead of sampling.
        max_steps: Cut an episode that lasts longer.
        video: Save a GIF of one episode at the end of the run, or at every evaluation.
        background: Play in another process while training goes on. A result is logged at the step of the
            weights that it used, and the next evaluation waits for it.
        task: The name of the task that `eval/return`, solving and `best.ckpt` go by. Default: all alike.
    """

    def __init__(
        self,
        every: int | None = None,
        every_seconds: float | None = None,
        episodes: int = 10,
        deterministic: bool = True,
        max_steps: int = MAX_EPISODE_STEPS,
        video: Literal["never", "end", "always"] = "never",
        background: bool = False,
        task: str | int | None = None,
    ) -> None:
        at_least(1, "eval", episodes=episodes, max_steps=max_steps)
        one_of(("never", "end", "always"), "eval", video=video)
        self.cadence = Cadence("eval", every, every_seconds)
        self.episodes, self.deterministic = episodes, deterministic
        self.max_steps, self.video, self.background = max_steps, video, background
        self.task = None if task is None else str(task)
        #: The place of `task` in the datamodule's list.
        self.target: int | None = None
        #: The latest evaluation's mean return on each task.
        self.scores: list[float] = []
        #: The step and mean return of the latest evaluation.
        self.step: int | None = None
        self.score = 0.0
        #: Called with the experience of each evaluation, in rollouts that begin and end with episodes.
        self.recorders: list[Callable[[Rollout], None]] = []
        #: The evaluations that ended in this round.
        self.results: list[Result] = []
        self._player: Player | None = None
        #: The step, policy's weights and algorithm's state of the evaluation under way.
        self._pending: tuple[int, list[Tensor], dict[str, Tensor] | None] | None = None
        self._told_of_cut = self._trained = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.cadence.default_to(trainer.datamodule.clock.budget // 10)
        self.cadence.done(0)
        self._names = names = [task.name for task in trainer.datamodule.tasks]
        if self.task is not None and self.task not in names:
            raise ConfigError(
                f"--eval.task {self.task} is not among --data.tasks.{suggest(self.task, names)}"
            )
        #: Whether there is an environment to play in.
        self.plays = trainer.datamodule.source is not None
        if not self.plays and (self.background or self.video != "never"):
            option = "background" if self.background else "video"
            raise ConfigError(f"--eval.{option} needs a policy that is evaluated in a --data.env.")
        if not self.plays:
            playing = {name: getattr(self, name) for name in ("episodes", "deterministic", "max_steps")}
            idle(Evaluation, "eval", "without a policy that is evaluated in a --data.env", **playing)
        self.target = None if self.task is None else names.index(self.task)
        self.step, self._trained, self._pending, self.results = None, False, None, []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._trained:
            self._open(trainer.datamodule, pl_module)

    def _open(self, data: Any, pl_module: Any) -> None:
        self._trained, clock = True, pl_module.clock
        if self.plays:
            copies = copies_for(self._share(pl_module), data.source, data.num_envs)
            self._player = Player(pl_module.policy, data.source, copies)
            if self.background and self.cadence.enabled:
                self._player.move_to_worker(data.stock, data.runners.timeout)
            if self._pending is not None:
                self._player.begin(self._trial(pl_module, *self._pending[:2]))
        if self._pending is None and self.cadence.enabled and self._at_start(clock):
            self._begin(pl_module)
            self._finish(pl_module, wait=not self.background)

    def _at_start(self, clock: Clock) -> bool:
        """Step 0 is evaluated with the weights that take the first step, so after any pretraining."""
        return clock.step == 0 and not clock.pretraining

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.results = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.poll(pl_module)

    def poll(self, algorithm: Any) -> None:
        """Take in an evaluation that has ended, and begin one if it is time. Other callbacks may ask too."""
        clock = algorithm.clock
        self._finish(algorithm, wait=clock.over)
        unconditional = clock.over or self._at_start(clock)
        if self.cadence.enabled and self._pending is None and (self.cadence.due(clock) or unconditional):
            self._begin(algorithm)
            self._finish(algorithm, wait=clock.over or not self.background)
            self.cadence.done(clock.step)

    def evaluate(self, algorithm: Any) -> float:
        """The mean return of the present policy; played at most once per step."""
        if not self._trained:  # An earlier callback's `on_train_start` asks.
            self._open(algorithm.trainer.datamodule, algorithm)
        self._finish(algorithm, wait=True)
        self._begin(algorithm)
        self._finish(algorithm, wait=True)
        return self.score

    def _share(self, algorithm: Any) -> int:
        ranks = algorithm.clock.ranks
        return len(range(ranks.rank, self.episodes, ranks.size))

    def _trial(self, algorithm: Any, step: int, weights: list[Tensor]) -> Trial:
        data = algorithm.trainer.datamodule
        how = (self._share(algorithm), data.own_seed(EVALUATION, step), self.deterministic, self.max_steps)
        contexts = data.contexts(data.own_seed(CONTEXT, step))
        return Trial(weights, *how, bool(self.recorders), data.source.each_task(), contexts)

    def _begin(self, algorithm: Any) -> None:
        clock = algorithm.clock
        if self.step == clock.step:
            return
        with clock.timing("evaluate"):
            if losses := algorithm.trainer.datamodule.held_out_metrics(algorithm):
                algorithm.report(losses)
            if self._player is None:
                self.step = clock.step
                if HELD_OUT_LOSS in losses:
                    self.results.append(Result(clock.step, -losses[HELD_OUT_LOSS], [], None))
                return
            trial = self._trial(algorithm, clock.step, weights_of(algorithm.policy))
            state = copy.deepcopy(algorithm.state_dict()) if self.background else None
            self._pending = (clock.step, trial.weights, state)
            self._player.begin(trial)
            if self.video == "always":
                self._record(algorithm)

    def _finish(self, algorithm: Any, wait: bool) -> None:
        clock = algorithm.clock
        if self._player is None or self._pending is None or (not wait and clock.ranks.any(self._player.busy)):
            return
        (step, _, state), self._pending = self._pending, None
        with clock.timing("evaluate"):
            try:
                mine, experience = self._player.finish()
            except TrainingError as error:
                where = f"Evaluation in {algorithm.trainer.datamodule.source.name} failed at step {step:,}"
                raise TrainingError(f"{where}: {error}.") from error
            played = [episode for share in clock.ranks.gather(mine) for episode in share]
            for rollout in experience:
                for record in self.recorders:
                    record(rollout)
        if not self._told_of_cut and any(episode.end_reason == CUT for episode in played):
            notices.warning(f"Evaluation episodes are cut at {self.max_steps:,} steps (--eval.max_steps).")
            self._told_of_cut = True
        groups = by_task(played, len(self._names))
        self.scores = list(map(mean_return, groups))
        metrics = summarize(played if self.target is None else groups[self.target], "eval")
        metrics |= {
            f"task/{name}/eval_return": score for name, score in zip(self._names, self.scores, strict=True)
        }
        self.step, self.score = step, metrics["eval/return"]
        self.results.append(Result(step, self.score, self.scores, state))
        algorithm.report(metrics, step)

    def _record(self, algorithm: Any) -> None:
        if algorithm.clock.ranks.rank:
            return
        folder, data = RunFolder(algorithm.trainer.default_root_dir), algorithm.trainer.datamodule
        path = folder.artifacts / "videos" / f"step_{algorithm.clock.step:09d}.gif"
        seed, steps = data.own_seed(EVALUATION, algorithm.clock.step), min(self.max_steps, VIDEO_STEPS)
        contexts = data.contexts(data.own_seed(CONTEXT, algorithm.clock.step))
        try:
            record_video(algorithm.policy, data.source, path, 1, seed, self.deterministic, steps, contexts)
        except Exception as error:  # A renderer's trouble should not cost the run.
            reason = error if isinstance(error, LightningRLError) else repr(error)
            notices.warning(f"No videos will be recorded. {reason}")
            self.video = "never"

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        # After the last checkpoint, in case a renderer takes the process down.
        if self.video == "end" and self._trained and pl_module.clock.over:
            self._record(pl_module)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        player, self._player = self._player, None
        if player is not None:
            player.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "score": self.score,
            "scores": self.scores,
            "last_step": self.cadence.last_step,
            "pending": self._pending,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self.score, self.scores = state_dict["step"], state_dict["score"], state_dict["scores"]
        self.cadence.done(state_dict["last_step"])
        # Copied, since a checkpoint's tensors are mapped from its file.
        self._pending = copy.deepcopy(state_dict["pending"])


def find_evaluation(trainer: Any) -> Evaluation | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Evaluation)), None)
