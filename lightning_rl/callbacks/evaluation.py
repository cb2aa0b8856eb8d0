"""Periodic evaluation."""

import copy
from contextlib import closing
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_rl.config.schema import Count, Positive, Repeats, Whole, note_unused
from lightning_rl.core.batches import Episode, Rollout
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence, Clock
from lightning_rl.core.run import EvaluationResult, Run, Score, run_of
from lightning_rl.data.collect.episodes import by_task, mean_return, success_rate, summarize
from lightning_rl.data.collect.messages import weights_of
from lightning_rl.data.collect.whole_episodes import CUT, MAX_EPISODE_STEPS, Play
from lightning_rl.envs.seeding import CONTEXT, EVALUATION, TESTING
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, LightningRLError, TrainingError, notice_once, notices, suggest
from lightning_rl.evaluation.jobs import Evaluator, Job
from lightning_rl.evaluation.playing import copies_for, record_video
from lightning_rl.runs.pictures import drawing

VIDEO_STEPS = 1000
HELD_OUT_LOSS = "holdout/loss"


class Evaluation(RunCallback):
    """Evaluates a frozen copy of the policy in separate environments: at step 0, periodically and at the end.

    With a data set, it also reports the losses on held-out data, and its steps are updates.

    Args:
        every: The number of steps between evaluations. 0 turns evaluation off. Default: a tenth of the
            budget, unless `every_seconds` is set.
        every_seconds: The number of seconds between evaluations. Default: by steps only.
        episodes: The number of episodes in each evaluation, per task. Their seeds are new each time, and
            apart from those of training.
        deterministic: Take the most likely action, instead of sampling one.
        max_steps: Cut an evaluation episode off after this many steps.
        video: When to save a GIF of one episode: never, at the end of the run, or at every evaluation.
        background: Evaluate in another process while training goes on. A result is logged at the step of the
            weights that it used, and the next evaluation waits for it.
        task: The name of the task whose score decides `eval/return`, solving and `best.ckpt`. Default: the
            mean over all tasks.
        metric: The score by which `best.ckpt` is chosen. Default: --solved.metric, else `return`.
    """

    def __init__(
        self,
        every: Whole | None = None,
        every_seconds: Positive | None = None,
        episodes: Repeats = 10,
        deterministic: bool = True,
        max_steps: Count = MAX_EPISODE_STEPS,
        video: Literal["never", "end", "always"] = "never",
        background: bool = False,
        task: str | int | None = None,
        metric: Score | None = None,
    ) -> None:
        self.take_options(Evaluation, "eval", locals())
        self.cadence = Cadence(every, every_seconds)
        self.episodes, self.deterministic = episodes, deterministic
        self.max_steps, self.video, self.background = max_steps, video, background
        self.task = None if task is None else str(task)
        self.target: int | None = None
        self.keep_rollouts, self.metric = False, metric
        self.ranked_by: Score = metric or "return"
        #: The latest evaluation's step, mean return, and mean return on each task.
        self.step: int | None = None
        self.score, self.scores = 0.0, list[float]()
        self._evaluator: Evaluator | None = None
        #: The step, policy's weights and algorithm's state of the evaluation under way.
        self._pending: tuple[int, list[Tensor], dict[str, Tensor] | None] | None = None
        self._told_of_cut = self._trained = False

    def join(self, run: Run) -> None:
        run.evaluation, names = self, [task.name for task in run.tasks]
        self.cadence.default_to(run.clock.budget // 10)
        self.cadence.done(0)
        if self.task is not None and self.task not in names:
            raise ConfigError(
                f"--eval.task {self.task} is not among --data.tasks.{suggest(self.task, names)}"
            )
        if run.data.source is None:
            lacking = "a policy that is evaluated in a --data.env"
            if self.metric is not None:
                raise ConfigError(f"--eval.metric needs {lacking}.")
            if self.background or self.video != "never":
                raise ConfigError(f"--eval.{'background' if self.background else 'video'} needs {lacking}.")
            playing = {
                "episodes": self.episodes,
                "deterministic": self.deterministic,
                "max_steps": self.max_steps,
            }
            note_unused(Evaluation, "eval", f"without {lacking}", **playing)
        self.target = None if self.task is None else names.index(self.task)
        self.step, self._trained, self._pending, self.keep_rollouts = None, False, None, False
        self._latest: EvaluationResult | None = None
        run.ready.subscribe(partial(self._choose_metric, run))

    @property
    def cuts_episodes(self) -> bool:
        return self.cadence.enabled and self._evaluator is not None and self._evaluator.cuts_episodes

    def _choose_metric(self, run: Run) -> None:
        self.ranked_by = self.metric or (run.criterion and run.criterion.metric) or "return"
        run.needs_success |= self.ranked_by == "success_rate"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(run_of(trainer))

    def _open(self, run: Run) -> None:
        if self._trained:
            return
        self._trained = True
        if source := run.data.source:
            copies = copies_for(self._share(run), source, run.data.num_envs)
            timeout = run.data.timeout if self.background and self.cadence.enabled else None
            self._evaluator = Evaluator(
                run.player(training=False), source, copies, timeout, run.data.sharing()
            )
            if self._pending is not None:
                self._evaluator.begin(self._job(run, source, *self._pending[:2]))
        if (
            self._pending is None
            and self.cadence.enabled
            and self._at_start(run.clock)
            and not run.trial_rounds
        ):
            self._begin(run)
            self._finish(run, wait=not self.background)

    def _at_start(self, clock: Clock) -> bool:
        """Step 0 is evaluated with the weights that take the first step, so after any pretraining."""
        return clock.step == 0 and not clock.pretraining

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        self.poll(run_of(trainer))

    def poll(self, run: Run) -> None:
        clock = run.clock
        self._finish(run, wait=clock.over)
        unconditional = clock.over or self._at_start(clock)
        if self.cadence.enabled and self._pending is None and (self.cadence.due(clock) or unconditional):
            self._begin(run)
            self._finish(run, wait=clock.over or not self.background)
            self.cadence.done(clock.step)

    def evaluate(self, run: Run) -> EvaluationResult:
        self._open(run)  # An earlier callback's `on_train_start` may ask.
        self._finish(run, wait=True)
        self._begin(run)
        self._finish(run, wait=True)
        # After a resume, only the returns of an earlier evaluation at this step are known.
        latest = self._latest or EvaluationResult(0, self.score, self.scores, metrics=run.clock.latest)
        return latest._replace(step=run.clock.step)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (run := run_of(trainer)).fitting:
            self._assess(run, testing=False)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._assess(run_of(trainer), testing=True)

    def _assess(self, run: Run, testing: bool) -> None:
        """For `Trainer.validate` and `test`, which return what is given to `log`."""
        step = run.clock.step if run.algorithm.loaded_step is None else run.algorithm.loaded_step
        metrics, played, source = run.data.validate(), list[Episode](), run.data.source
        if source is None and not metrics:
            raise ConfigError("There is nothing to evaluate on. Give the datamodule an env, or a holdout.")
        if source is not None:
            copies = copies_for(self._share(run), source, run.data.num_envs)
            with closing(
                Evaluator(run.player(training=False), source, copies, None, run.data.sharing())
            ) as evaluator:
                job = self._job(run, source, step, weights_of(run.player(training=False)))
                seed = run.data.own_seed(TESTING) if testing else job.play.seed
                evaluator.begin(job._replace(play=job.play._replace(seed=seed), keep_rollouts=False))
                played = self._collect(run, evaluator, step)[0]
            metrics |= self._summary(run, played, "test" if testing else "eval")
        run.validating = EvaluationResult(step, 0.0, [], episodes=played, metrics=metrics)
        run.algorithm.log_dict({name: torch.tensor(x, dtype=torch.float64) for name, x in metrics.items()})

    def _share(self, run: Run) -> int:
        episodes = min(self.episodes, run.trial_rounds or self.episodes)
        return len(range(run.clock.ranks.rank, episodes, run.clock.ranks.size))

    def _job(self, run: Run, source: EnvSource, step: int, weights: list[Tensor]) -> Job:
        play = Play(self._share(run), run.data.own_seed(EVALUATION, step), self.deterministic, self.max_steps)
        contexts = run.algorithm.task_contexts(run.data.own_seed(CONTEXT, step))
        return Job(weights, play, source.each_task(), contexts, self.keep_rollouts)

    def _begin(self, run: Run) -> None:
        algorithm, clock, source = run.algorithm, run.clock, run.data.source
        if self.step == clock.step:
            return
        with clock.timing("evaluate"):
            if losses := run.data.validate():
                algorithm.report(losses)
            if self._evaluator is None or source is None:
                self.step = clock.step
                if HELD_OUT_LOSS in losses:
                    run.evaluated.emit(
                        EvaluationResult(clock.step, -losses[HELD_OUT_LOSS], [], metrics=losses)
                    )
                return
            job = self._job(run, source, clock.step, weights_of(run.player(training=False)))
            self._pending = (
                clock.step,
                job.weights,
                copy.deepcopy(algorithm.state_dict()) if self.background else None,
            )
            self._evaluator.begin(job)
            if self.video == "always":
                self._record(run)

    def _finish(self, run: Run, wait: bool) -> None:
        clock, evaluator = run.clock, self._evaluator
        if evaluator is None or self._pending is None or (not wait and clock.ranks.any(evaluator.busy)):
            return
        (step, _, state), self._pending = self._pending, None
        with clock.timing("evaluate"):
            played, rollouts = self._collect(run, evaluator, step)
        if run.roster is not None:
            rollouts = list(map(run.roster.own_steps, rollouts))
        metrics = self._summary(run, played, "eval")
        self.step, self.score = step, metrics["eval/return"]
        self.scores = [metrics[f"task/{task.name}/eval_return"] for task in run.tasks]
        run.algorithm.report(metrics, step)
        self._latest = EvaluationResult(step, metrics[f"eval/{self.ranked_by}"], self.scores, metrics=metrics)
        run.evaluated.emit(self._latest._replace(state=state, rollouts=rollouts, episodes=played))

    def _collect(self, run: Run, evaluator: Evaluator, step: int) -> tuple[list[Episode], list[Rollout]]:
        """All ranks' episodes, and this rank's steps."""
        try:
            mine, rollouts = evaluator.finish()
        except TrainingError as error:
            raise TrainingError(
                f"Evaluation in {evaluator.source.name} failed at step {step:,}: {error}."
            ) from error
        played = [episode for share in run.clock.ranks.gather(mine) for episode in share]
        if not self._told_of_cut and any(episode.end_reason == CUT for episode in played):
            notices.warning(f"Evaluation episodes are cut at {self.max_steps:,} steps (--eval.max_steps).")
            self._told_of_cut = True
        silent = all(episode.success is None for episode in played)
        if silent and run.needs_success and not run.clock.latest.get("eval/success_rate"):
            notice_once(
                "No episode's info has had `is_success` or `success` so far, so all count as failures."
            )
        return played, rollouts

    def _summary(self, run: Run, played: list[Episode], group: str) -> dict[str, float]:
        groups = by_task(played, len(run.tasks))
        succeeds = run.knows_success or any(episode.success is not None for episode in played)
        scored = played if self.target is None else groups[self.target]
        metrics = summarize(scored, group, succeeds, run.clock.latest)
        for task, episodes in zip(run.tasks, groups, strict=True):
            metrics[f"task/{task.name}/{group}_return"] = mean_return(episodes)
            if succeeds:
                metrics[f"task/{task.name}/{group}_success_rate"] = success_rate(episodes)
        return metrics

    def _record(self, run: Run) -> None:
        if run.clock.ranks.rank or run.data.source is None or not run.keeps_files:
            return
        job = self._job(run, run.data.source, run.clock.step, [])
        play = job.play._replace(episodes=1, max_steps=min(self.max_steps, VIDEO_STEPS))
        with drawing(run.algorithm, "videos", "a video") as folder:
            try:
                path = folder / f"step_{run.clock.step:09d}.gif"
                record_video(path, run.data.source, run.player(training=False), play, job.contexts)
            except Exception as error:  # A renderer's trouble should not cost the run.
                reason = error if isinstance(error, LightningRLError) else repr(error)
                notices.warning(f"No videos will be recorded. {reason}")
                self.video = "never"

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        # After the last checkpoint, in case a renderer takes the process down.
        if self.video == "end" and self._trained and run.clock.over:
            self._record(run)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator is not None:
            evaluator.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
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
