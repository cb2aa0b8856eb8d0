"""Periodic evaluation."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.core.clock import Cadence
from lightning_rl.data.datamodule import EVALUATION
from lightning_rl.data.episodes import summarize
from lightning_rl.data.evaluation import CUT, MAX_COPIES, MAX_EPISODE_STEPS, record_video
from lightning_rl.data.player import Player, Trial
from lightning_rl.data.serialization import weights_of
from lightning_rl.errors import LightningRLError, TrainingError, at_least, notices, one_of
from lightning_rl.runs.folder import RunFolder

VIDEO_STEPS = 1000


class Result(NamedTuple):
    step: int
    score: float
    #: The algorithm's state at that step, if it may have moved on since.
    state: dict[str, Tensor] | None


class Evaluation(Callback):
    """Plays a frozen copy of the policy in environments of its own: at step 0, periodically and at the end.

    Args:
        every: Steps between evaluations. Default: a tenth of the budget. 0 turns them off.
        every_seconds: Seconds between evaluations.
        episodes: Episodes per evaluation, on seeds that are new each time.
        deterministic: Take the most likely action instead of sampling.
        max_steps: Cut an episode that lasts longer.
        video: Save a GIF of one episode at the end of the run, or at every evaluation.
        background: Play in another process while training goes on. A result is logged at the step of the
            weights that it used, and the next evaluation waits for it.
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
    ) -> None:
        at_least(1, "eval", episodes=episodes, max_steps=max_steps)
        one_of(("never", "end", "always"), "eval", video=video)
        self.cadence = Cadence("eval", every, every_seconds)
        self.episodes, self.deterministic = episodes, deterministic
        self.max_steps, self.video, self.background = max_steps, video, background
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
        self.step, self._trained, self._pending, self.results = None, False, None, []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._trained, data = True, trainer.datamodule
        # A process per episode would cost more to start than it saves.
        copies = data.num_envs if data.source.vectorization == "subprocess" else MAX_COPIES
        self._player = Player(pl_module.policy, data.source, max(min(self._share(pl_module), copies), 1))
        if self.background and self.cadence.enabled:
            self._player.move_to_worker(data.supply.stock, data.runners.timeout)
        if self._pending is not None:
            self._player.begin(self._trial(pl_module, *self._pending[:2]))
        elif self.cadence.enabled and pl_module.clock.env_steps == 0:
            self._begin(pl_module)
            self._finish(pl_module, wait=not self.background)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.results = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.poll(pl_module)

    def poll(self, algorithm: Any) -> None:
        """Take in an evaluation that has ended, and begin one if it is time. Other callbacks may ask too."""
        clock = algorithm.clock
        self._finish(algorithm, wait=clock.over)
        if self.cadence.enabled and self._pending is None and (self.cadence.due(clock) or clock.over):
            self._begin(algorithm)
            self._finish(algorithm, wait=clock.over or not self.background)
            self.cadence.done(clock.env_steps)

    def evaluate(self, algorithm: Any) -> float:
        """The mean return of the present policy; played at most once per step."""
        self._finish(algorithm, wait=True)
        self._begin(algorithm)
        self._finish(algorithm, wait=True)
        return self.score

    def _share(self, algorithm: Any) -> int:
        ranks = algorithm.clock.ranks
        return len(range(ranks.rank, self.episodes, ranks.size))

    def _trial(self, algorithm: Any, step: int, weights: list[Tensor]) -> Trial:
        seed, share = algorithm.trainer.datamodule.own_seed(EVALUATION, step), self._share(algorithm)
        return Trial(weights, share, seed, self.deterministic, self.max_steps, bool(self.recorders))

    def _begin(self, algorithm: Any) -> None:
        assert self._player is not None
        clock = algorithm.clock
        if self.step == clock.env_steps:
            return
        with clock.timing("evaluate"):
            trial = self._trial(algorithm, clock.env_steps, weights_of(algorithm.policy))
            state = copy.deepcopy(algorithm.state_dict()) if self.background else None
            self._pending = (clock.env_steps, trial.weights, state)
            self._player.begin(trial)
            if self.video == "always":
                self._record(algorithm)

    def _finish(self, algorithm: Any, wait: bool) -> None:
        assert self._player is not None
        clock = algorithm.clock
        if self._pending is None or (not wait and clock.ranks.any(self._player.busy)):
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
        metrics = summarize(played, "eval")
        self.step, self.score = step, metrics["eval/return"]
        self.results.append(Result(step, self.score, state))
        algorithm.report(metrics, step)

    def _record(self, algorithm: Any) -> None:
        if algorithm.clock.ranks.rank:
            return
        folder, data = RunFolder(algorithm.trainer.default_root_dir), algorithm.trainer.datamodule
        path = folder.artifacts / "videos" / f"step_{algorithm.clock.env_steps:09d}.gif"
        seed, steps = data.own_seed(EVALUATION, algorithm.clock.env_steps), min(self.max_steps, VIDEO_STEPS)
        try:
            record_video(algorithm.policy, data.source, path, 1, seed, self.deterministic, steps)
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
            "last_step": self.cadence.last_step,
            "pending": self._pending,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self.score = state_dict["step"], state_dict["score"]
        self.cadence.done(state_dict["last_step"])
        self._pending = copy.deepcopy(
            state_dict["pending"]
        )  # A checkpoint's tensors are mapped from its file.


def find_evaluation(trainer: Any) -> Evaluation | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Evaluation)), None)
