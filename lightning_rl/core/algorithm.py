"""The base of every algorithm: it runs a round, and a subclass says what one update is."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from lightning_rl.backend.compilation import before_each_run, tracing
from lightning_rl.backend.lightning_internals import call_hook, count_rounds, set_logging_step
from lightning_rl.config.schema import Count, Positive, Requires, check_options
from lightning_rl.core.adam import FLUSH_EVERY, Adam
from lightning_rl.core.batches import Episode, Needs, Rollout, Round, Transitions
from lightning_rl.core.compiling import Payoff, Work, choose
from lightning_rl.core.extension import Extension
from lightning_rl.core.gradients import OWN_CLIPPING, Clipping, apply_gradients, apply_with_hooks
from lightning_rl.core.groups import Groups, Keys, read_keys
from lightning_rl.core.lifecycle import Lifecycle
from lightning_rl.core.modes import as_when_acting
from lightning_rl.core.optimizer import TraceableOptimizer, trainable
from lightning_rl.core.rates import follow_schedule, settle_rates
from lightning_rl.core.run import run_of
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.functional.schedules import Schedule
from lightning_rl.imports import plain
from lightning_rl.networks.batch_normed import BatchNorm
from lightning_rl.spaces.images import Channels

Metrics = dict[str, Tensor]


class Algorithm(Lifecycle):
    """The base class of every algorithm. It is a `LightningModule`.

    A subclass sets `needs`, and defines `build`, `configure_optimizers` and `update`.

    Args:
        lr_schedule: How the learning rates change over the budget. `linear` and `cosine` take them to 0.
        max_grad_norm: Clip the gradient to this norm. Default: no limit.
        normalize_observations: Standardise Box observations, except images, by their running mean and
            standard deviation.
        frame_stack: The number of latest observations that the networks see together.
        encoder: The import path of your own `nn.Module` that turns observations into features. Default: the
            built-in encoder.
        encoder_kwargs: Keyword arguments for the encoder, whether it is your own or the built-in one.
            Default: none.
        compile: Whether to compile acting and the whole update: `true`, `false` or `auto`. A compiled run
            starts later and then runs faster. `auto` compiles if the budget is large enough to repay the
            wait.
        images: How to read arrays as images: with their channels `first` or `last`, or `none` to treat no
            array as an image. A mapping gives such a value for single parts of the observation, as in
            `{board: first}`. Default: guessed from the shape and bounds.
        keep_shapes: Pass arrays that are not images to your own encoder in their original shape, instead of
            flattened.
        actor_obs: The keys of a Dict observation that the policy reads. Default: `policy` if there are keys
            `policy` and `critic`, else all.

    Attributes:
        needs: The `kit.Needs` that says what data the algorithm learns from. Set it in the constructor.
        policy: The `Policy` that acts, and that is evaluated and exported. Create it in `build`.
        policy_options: The keyword arguments to pass to the policy's constructor, such as `frame_stack`.
        fixed_options: A class attribute with the names of the options that shape the saved state, and so
            cannot change when a run resumes.
        learns_as_it_acts: A class attribute. If true, the policy stays in eval mode during `update`, so that
            its probabilities are those that it acted by. Batch norm statistics then follow each rollout,
            after the update.
        extensions: A `ModuleDict` of the `Extension` objects that take part in training.
        clock: The run's counters of steps and updates.
        meter: Collects values that are logged as means.
    """

    fixed_options: ClassVar[frozenset[str]] = frozenset(
        {"hidden", "activation", "normalize_observations", "frame_stack", "encoder", "encoder_kwargs"}
        | {"images", "keep_shapes", "actor_obs"}
    )

    learns_as_it_acts: ClassVar[bool] = False

    compiling_pays: ClassVar[Payoff] = Payoff()

    needs: Needs
    #: Where `lr_schedule` ends, as a share of each rate.
    _final_lr_share = 0.0

    def __init__(
        self,
        lr_schedule: Schedule = "constant",
        max_grad_norm: Positive | None = None,
        normalize_observations: bool = False,
        frame_stack: Count = 1,
        encoder: str | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        compile: bool | Literal["auto"] = "auto",
        images: Channels | dict[str, Channels] | None = None,
        keep_shapes: Annotated[bool, Requires("encoder")] = False,
        actor_obs: Keys | None = None,
    ) -> None:
        super().__init__()
        check_options(Algorithm, "model", locals())
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.lr_schedule = lr_schedule
        self.max_grad_norm = max_grad_norm
        self.frame_stack, self.images_option = frame_stack, images
        self.compile_option, self.compile_update = compile, compile != "auto" and bool(compile)
        self.policy_options = {
            "normalize_observations": normalize_observations,
            "frame_stack": frame_stack,
            "encoder": plain(encoder),
            "encoder_kwargs": encoder_kwargs,
        } | ({"keep_shapes": True} if keep_shapes else {})
        if actor_obs is not None and "actor_obs" not in self.group_options:
            raise ConfigError(
                f"{type(self).__name__} reads the whole observation, and cannot take --model.actor_obs. Drop "
                "keys with gymnasium.wrappers.FilterObservation, or use PPO or SAC."
            )
        self.asked_groups = Groups(read_keys("actor_obs", actor_obs))
        self._use_groups(self.asked_groups)

    # What a subclass supplies, besides `refusal`, `build` and `configure_optimizers`.

    def update(self, batch: Any) -> Any:
        """Learn from one batch, by calling `learn` once for each update.

        With prioritised replay, return the new priority of each row. Otherwise return None.

        Args:
            batch: The fresh `Rollout`, or `Transitions` if `needs` asks for a replay buffer.
        """
        raise NotImplementedError

    def held_out(self, batch: Any) -> Metrics:
        """Return the losses, by name, on a batch of a data set that is not trained on.

        They are logged under `holdout/`. In a run with no environment, the one named `loss` picks
        `best.ckpt`.

        Args:
            batch: `Transitions` from the held-out episodes.
        """
        return {}

    def summarize_held_out(self, batches: Iterator[Any]) -> Metrics:
        """Offline: what is not a mean over the held-out batches, such as a ratio or a picture."""
        return {}

    def task_contexts(self, seed: int) -> list[Transitions]:
        """For a meta-learner: what its policy is shown of each task that it is about to be evaluated on."""
        return []

    def _updates_per_rollout(self, steps: int) -> tuple[int, int] | None:
        """With no replay: the updates that so many steps get, and the rows of each. None if unknown."""
        return None

    def anneal(self, progress: float) -> None:
        """Set the values that follow a schedule, before a round's updates.

        The base class applies `lr_schedule` here, so an override should call it too.

        Args:
            progress: The fraction of the budget that was spent before this round.
        """
        for optimizer in self._every_optimizer():
            follow_schedule(optimizer, self.lr_schedule, progress, self._final_lr_share)

    # What a subclass calls.

    def own_parameters(self) -> list[nn.Parameter]:
        """Return all parameters except those of the extensions, which have optimisers of their own."""
        return [param for name, param in self.named_parameters() if not name.startswith("extensions.")]

    def learn(self, step: Callable[..., Metrics], *args: Any) -> Metrics:
        """Run and count one update, compiled if the run compiles, and return its results.

        Results with a name like `group/name` are logged as means. For compiling, whatever `step` reads that
        changes between calls must be a tensor or an argument.

        Args:
            step: A function that computes a loss, calls `minimize` and returns a dict of tensors.
            args: The arguments for `step`.
        """
        results = self._compiled(step)(*args)
        self.meter.add({name: value for name, value in results.items() if "/" in name})
        self.clock.updates += 1
        if self.clock.updates % FLUSH_EVERY == 0:
            for optimizer in self._every_optimizer():
                if isinstance(optimizer, Adam):
                    optimizer.flush()
        return results

    def minimize(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
        """Take the gradient of a loss, average it over ranks, clip it and step the optimiser.

        Extensions add their penalties here. Returns the loss without them, detached.

        Args:
            loss: A scalar tensor.
            optimizer: The optimiser of the parameters to train. A compiled update needs `kit.Adam`.
        """
        if tracing() and not isinstance(optimizer, TraceableOptimizer):
            raise TypeError(
                f"a graph would fix {type(optimizer).__name__}'s settings and counts; use kit.Adam"
            )
        before_each_run(self._modes.flags)
        params, total = trainable(optimizer), loss
        for extension in self._extensions.values():
            if (penalty := extension.penalty(params)) is not None:
                total = total + penalty
        if not params:  # All are frozen for now. A compiled graph must learn when that ends.
            if isinstance(optimizer, TraceableOptimizer):
                optimizer.apply([])
            return loss.detach()
        if hooks := self._gradient_hooks:
            if tracing():
                raise TypeError(f"a graph cannot call {hooks[0]}")
            call_hook(self.trainer, "on_before_backward", total)
        grads = torch.autograd.grad(total, params, allow_unused=True, materialize_grads=True)
        grads, clipping = (
            tuple(self.clock.ranks.mean_each(grads)),
            self._clipping or Clipping(self.max_grad_norm),
        )
        if hooks:
            apply_with_hooks(self, optimizer, params, grads, None if OWN_CLIPPING in hooks else clipping)
        else:
            apply_gradients(optimizer, params, grads, clipping)
        return loss.detach()

    def _compiled(self, step: Callable[..., Metrics]) -> Callable[..., Metrics]:
        return self._compiled_steps(step) if self.compile_update else step

    def _gradients_of(self, part: Tensor, optimizer: torch.optim.Optimizer) -> Metrics:
        """Of one part of a loss. Their sums over the parts go to `minimize` through `loss_with`."""
        before_each_run(self._modes.flags)
        params = trainable(optimizer)
        grads = torch.autograd.grad(part, params, allow_unused=True, materialize_grads=True) if params else ()
        return {str(place): grad for place, grad in enumerate(grads)}

    def restart(self, module: nn.Module, fresh: nn.Module) -> None:
        """Give a network rank 0's `fresh` weights, in place, and have the optimisers forget its past."""
        module.load_state_dict(self.clock.ranks.gather(fresh.state_dict())[0])
        for optimizer in self.trainer.optimizers:
            for param in module.parameters():
                optimizer.state.pop(param, None)

    # The round.

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.compile_option == "auto":
            choice = choose(run_of(self.trainer), self._work(), self.compiling_pays, self._gradient_hooks)
            self.compile_update, bar = choice.compiles, self.trainer.progress_bar_callback
            if (choice.compiles or bar is not None) and self.trainer.is_global_zero:
                print(choice.reason, flush=True)

    def _work(self) -> Work | None:
        run, clock = run_of(self.trainer), self.clock
        acts = 0 if clock.offline else clock.budget / (run.data.num_envs * clock.ranks.size)
        if replay := self.needs.replay:
            updates = clock.budget * (1 if clock.offline else run.updates_per_step) + clock.pretrain_updates
            return Work(updates, replay.batch_size * (replay.length or 1), acts)
        if not (steps := run.data.rollout_steps) or not (
            each := self._updates_per_rollout(steps * run.data.num_envs)
        ):
            return None
        return Work(each[0] * acts / steps, each[1], acts)

    def on_train_start(self) -> None:
        self._modes.take_over(self)

    def training_step(self, batch: Round, batch_idx: int) -> None:
        rollout, earlier = batch.rollout, self.clock.updates
        progress = min((self.clock.step - batch.steps) / self.clock.budget, 1.0)
        roster = run_of(self.trainer).roster
        with self.clock.timing("update"):
            (self.learn_from_round if roster is None else roster.learn)(batch, progress)
        if roster is not None:
            roster.after_round()
        if rollout is None and self.clock.updates != earlier + batch.updates:
            raise TrainingError(
                f"On a data set the budget counts updates, so {type(self).__name__}.update must call `learn` "
                "once per batch."
            )
        count_rounds(self.trainer)
        set_logging_step(self.trainer, self.clock.step)
        if self.clock.over:
            self.trainer.should_stop = True

    def learn_from_round(self, batch: Round, progress: float) -> None:
        self.anneal(progress)
        for optimizer in self._every_optimizer() if self.lr_schedule != "constant" else ():
            settle_rates(optimizer)
        if self._modes:
            self._learn_in_modes(batch, progress)
        else:
            self._learn_from(batch, progress)
        self._share_buffers()
        self._check_finite(self.meter.settle())

    def on_train_batch_end(self, *args: object) -> None:
        self._modes.rest()  # A callback may have called `train`.
        self.trainer.should_stop = self.clock.ranks.any(self.trainer.should_stop)

    def validation_step(self, batch: Sequence[Episode], batch_idx: int) -> None:
        """`batch` is an evaluation's episodes. In `fit`, their metrics are logged already."""

    def test_step(self, batch: Sequence[Episode], batch_idx: int) -> None:
        """`batch` is the test's episodes."""

    def to_store(self, rollout: Rollout) -> Rollout:
        """Fresh steps as the replay should keep them."""
        for extension in self._extensions.values():
            if extension.rewrites_fresh:
                with self._modes.learning() if self._modes else nullcontext():
                    rollout = extension.rewrite_fresh(self, rollout.to(self.device)).to(rollout.reward.device)
        return rollout

    def _every_optimizer(self) -> list[torch.optim.Optimizer]:
        leader = run_of(self.trainer).algorithm  # Its extensions hold the partners' optimisers too.
        extensions = cast(Iterable[Extension], leader.extensions.values())
        return [*self.trainer.optimizers, *(x for part in extensions for x in part.optimizers)]

    def _learn_from(self, batch: Round, progress: float) -> None:
        if batch.replay is None:
            assert batch.rollout is not None
            rollout = batch.rollout.to(self.device)
            for extension in self._extensions.values():
                rollout = extension.rewrite(self, rollout)
            self.update(rollout)
            # Only now, so that the update saw the inputs that the policy acted on.
            self._observe(batch.rollout)
            return
        if batch.rollout is not None:
            self._observe(batch.rollout)
        for drawn in batch.replay.draw(batch.updates, progress):
            for extension in self._extensions.values():
                drawn = drawn._replace(batch=extension.rewrite_drawn(self, drawn))
            if (result := self.update(drawn.batch)) is not None:
                drawn.source.write_back(drawn.rows, result)

    def _learn_in_modes(self, batch: Round, progress: float) -> None:
        with self._modes.learning(), as_when_acting(self.policy) if self.learns_as_it_acts else nullcontext():
            self._learn_from(batch, progress)
        if self.learns_as_it_acts and batch.rollout and self._modes.keeps_statistics(self.policy.encoder):
            with self._modes.authored():
                self.policy.gather_statistics(batch.rollout.to(self.device))

    def _observe(self, rollout: Rollout) -> None:
        for part in self.perceptions():
            part.preprocess.observe(rollout.obs, self.clock.ranks)
        for extension in self._extensions.values():
            extension.observe(self, rollout)

    def _share_buffers(self) -> None:
        """Our batch norms keep statistics, and so may a user's encoder and its copies in target networks."""
        if self.clock.ranks.size > 1:
            kinds = {BatchNorm, *(type(part.encoder) for part in self.perceptions() if part.has_own_encoder)}
            keepers = [part for part in self.modules() if type(part) in kinds]
            buffers = [part for keeper in keepers for part in keeper.buffers() if part.is_floating_point()]
            for buffer, mean in zip(buffers, self.clock.ranks.mean_each(buffers), strict=True):
                buffer.copy_(mean)

    def _check_finite(self, sums: dict[str, float]) -> None:
        for name, value in sums.items():
            if not math.isfinite(value):
                raise TrainingError(
                    f"{type(self).__name__}'s {name} became {value} at step {self.clock.step:,}. "
                    "Try a lower --model.lr, a --model.max_grad_norm or smaller rewards."
                )
