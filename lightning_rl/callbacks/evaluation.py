"""Periodic evaluation."""

from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from lightning_rl.core.batches import Rollout
from lightning_rl.core.clock import Cadence
from lightning_rl.data.datamodule import EVALUATION
from lightning_rl.data.episodes import summarize
from lightning_rl.data.evaluation import CUT, MAX_COPIES, MAX_EPISODE_STEPS, Evaluator, record_video
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.errors import LightningRLError, TrainingError, at_least, notices, one_of
from lightning_rl.runs.folder import RunFolder

VIDEO_STEPS = 1000


class Evaluation(Callback):
    """Plays a frozen copy of the policy in environments of its own: at step 0, periodically and at the end.

    Args:
        every: Steps between evaluations. Default: a tenth of the budget. 0 turns them off.
        every_seconds: Seconds between evaluations.
        episodes: Episodes per evaluation, on seeds that are new each time.
        deterministic: Take the most likely action instead of sampling.
        max_steps: Cut an episode that lasts longer.
        video: Save a GIF of one episode at the end of the run, or at every evaluation.
    """

    def __init__(
        self,
        every: int | None = None,
        every_seconds: float | None = None,
        episodes: int = 10,
        deterministic: bool = True,
        max_steps: int = MAX_EPISODE_STEPS,
        video: Literal["never", "end", "always"] = "never",
    ) -> None:
        at_least(1, "eval", episodes=episodes, max_steps=max_steps)
        one_of(("never", "end", "always"), "eval", video=video)
        self.cadence = Cadence("eval", every, every_seconds)
        self.episodes, self.deterministic = episodes, deterministic
        self.max_steps, self.video = max_steps, video
        #: The step and mean return of the latest evaluation.
        self.step: int | None = None
        self.score = 0.0
        #: Called with the experience of each evaluation, in rollouts that begin and end with episodes.
        self.recorders: list[Callable[[Rollout], None]] = []
        self._evaluator: Evaluator | None = None
        self._told_of_cut = self._trained = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.cadence.default_to(trainer.datamodule.clock.budget // 10)
        self.cadence.done(0)
        self.step, self._trained = None, False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._trained = True
        if self.cadence.enabled and pl_module.clock.env_steps == 0:
            self.evaluate(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.poll(pl_module)

    def poll(self, algorithm: Any) -> float | None:
        """Evaluate if it is time, and return this step's score if it has one. Other callbacks may ask too."""
        clock = algorithm.clock
        if self.cadence.enabled and (self.cadence.due(clock) or clock.over):
            self.evaluate(algorithm)
            self.cadence.done(clock.env_steps)
        return self.score if self.step == clock.env_steps else None

    def evaluate(self, algorithm: Any) -> float:
        """The mean return of the present policy; played at most once per step."""
        clock, data = algorithm.clock, algorithm.trainer.datamodule
        if self.step == clock.env_steps:
            return self.score
        with clock.timing("evaluate"):
            if self._evaluator is None:
                # A process per episode would cost more to start than it saves.
                copies = data.num_envs if data.source.vectorization == "subprocess" else MAX_COPIES
                self._evaluator = Evaluator(algorithm.policy, data.source, min(self.episodes, copies))
            self._evaluator.policy.load_state_dict(algorithm.policy.state_dict())
            keep = (
                (lambda rollout: [record(rollout) for record in self.recorders]) if self.recorders else None
            )
            try:
                played = self._evaluator.play(
                    self.episodes, self._seed(algorithm), self.deterministic, self.max_steps, None, keep
                )
            except TrainingError as error:
                where = f"Evaluation in {data.source.name} failed at step {clock.env_steps:,}"
                raise TrainingError(f"{where}: {error}.") from error
            if self.video == "always":
                self._record(algorithm)
        if not self._told_of_cut and any(episode.end_reason == CUT for episode in played):
            notices.warning(f"Evaluation episodes are cut at {self.max_steps:,} steps (--eval.max_steps).")
            self._told_of_cut = True
        metrics = summarize(played, "eval")
        self.step, self.score = clock.env_steps, metrics["eval/return"]
        algorithm.report(metrics)
        return self.score

    def _seed(self, algorithm: Any) -> int:
        return derive_seed(algorithm.trainer.datamodule.seed, EVALUATION, algorithm.clock.env_steps)

    def _record(self, algorithm: Any) -> None:
        folder, source = RunFolder(algorithm.trainer.default_root_dir), algorithm.trainer.datamodule.source
        path = folder.artifacts / "videos" / f"step_{algorithm.clock.env_steps:09d}.gif"
        steps = min(self.max_steps, VIDEO_STEPS)
        try:
            record_video(algorithm.policy, source, path, 1, self._seed(algorithm), self.deterministic, steps)
        except Exception as error:  # A renderer's trouble should not cost the run.
            reason = error if isinstance(error, LightningRLError) else repr(error)
            notices.warning(f"No videos will be recorded. {reason}")
            self.video = "never"

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        # After the last checkpoint, in case a renderer takes the process down.
        if self.video == "end" and self._trained and pl_module.clock.over:
            self._record(pl_module)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator is not None:
            evaluator.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "score": self.score, "last_step": self.cadence.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self.score = state_dict["step"], state_dict["score"]
        self.cadence.done(state_dict["last_step"])


def find_evaluation(trainer: Any) -> Evaluation | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Evaluation)), None)
