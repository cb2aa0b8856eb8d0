"""The base of every algorithm: it runs a round, and a subclass says what one update is."""

import copy
import math
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_rl.backend.compilation import before_each_run, tracing
from lightning_rl.backend.compiled_steps import CompiledSteps
from lightning_rl.config.registry import CALLBACKS, DEFAULT_CALLBACKS
from lightning_rl.core.batches import Needs, Rollout, Round
from lightning_rl.core.clock import Clock
from lightning_rl.core.extension import Extension
from lightning_rl.core.meter import Meter
from lightning_rl.core.modes import Modes, as_when_acting
from lightning_rl.core.optimizer import TraceableOptimizer, trainable
from lightning_rl.core.rates import follow_schedule, prefer_changed_options, settle_rates
from lightning_rl.core.trainer_checks import check_trainer
from lightning_rl.errors import ConfigError, TrainingError, at_least, notice_once, one_of, positive
from lightning_rl.functional.schedules import SCHEDULES, Schedule
from lightning_rl.imports import path_of, plain
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.images import Channels
from lightning_rl.version import FORMAT_VERSION

if TYPE_CHECKING:
    from lightning_rl.core.policy import Policy

Metrics = dict[str, Tensor]


class Algorithm(LightningModule):
    """A subclass supplies `needs`, `build`, `configure_optimizers` and `update`.

    Args:
        lr_schedule: How the learning rates fall to 0 over the budget.
        max_grad_norm: Clip each gradient to this norm.
        normalize_observations: Standardise Box observations, images apart, by running statistics.
        frame_stack: Show the networks this many latest observations.
        encoder: The class path of an `nn.Module` to use instead of the encoder chosen from the space.
        encoder_kwargs: Arguments of the encoder.
        compile: Compile acting and the whole update. The run starts slower and goes faster.
        images: Whether pictures have their channels `first` or `last`, or `none` to read no array as a
            picture; or such a value for each of some leaves. Default: guessed from the shape and bounds.
        keep_shapes: Give your own `encoder` the arrays that are not pictures in their own shape, not flat.
    """

    #: Options that shape the saved state, so a resumed run cannot change them.
    fixed_options: ClassVar[frozenset[str]] = frozenset(
        {"hidden", "activation", "normalize_observations", "frame_stack", "encoder", "encoder_kwargs"}
        | {"images", "keep_shapes"}
    )

    #: Keep the policy in eval mode in `update` too, so that its probabilities are those that it acted by.
    #: A batch norm's statistics then follow each rollout, after the update.
    learns_as_it_acts: ClassVar[bool] = False

    policy: "Policy"
    needs: Needs
    clock: Clock

    def __init__(
        self,
        lr_schedule: Schedule = "constant",
        max_grad_norm: float | None = None,
        normalize_observations: bool = False,
        frame_stack: int = 1,
        encoder: str | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        images: Channels | dict[str, Channels] | None = None,
        keep_shapes: bool = False,
    ) -> None:
        super().__init__()
        one_of(SCHEDULES, "model", lr_schedule=lr_schedule)
        positive("model", max_grad_norm=max_grad_norm)
        at_least(1, "model", frame_stack=frame_stack)
        for choice in images.values() if isinstance(images, dict) else [images or "none"]:
            one_of(get_args(Channels), "model", images=choice)
        if keep_shapes and not encoder:
            raise ConfigError("--model.keep_shapes needs a --model.encoder.")
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.lr_schedule = lr_schedule
        self.max_grad_norm = max_grad_norm
        self.frame_stack, self.images_option = frame_stack, images
        self.compile_update = compile
        #: What every policy's constructor takes.
        self.policy_options: dict[str, Any] = {
            "normalize_observations": normalize_observations,
            "frame_stack": frame_stack,
            "encoder": plain(encoder),
            "encoder_kwargs": encoder_kwargs,
        } | ({"keep_shapes": True} if keep_shapes else {})
        self.extensions = nn.ModuleDict()
        self.meter = Meter()
        #: Called with everything that `report` is given, and its step.
        self.listeners: list[Callable[[Mapping[str, float], int], None]] = []
        #: The run's options, kept in its checkpoints.
        self.run_config: dict[str, Any] | None = None
        self._modes, self._compiled_steps = Modes(), CompiledSteps()
        self._extension_states: dict[str, Any] = {}
        #: The modules that each extension had before it was first built.
        self._unbuilt: dict[Extension, set[str]] = {}

    # What a subclass supplies.

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        """Why this algorithm cannot serve these spaces, and which one can; None if it can."""
        return None

    def build(self, spaces: Spaces) -> None:
        """Create `self.policy` and the other networks."""
        raise NotImplementedError

    def update(self, batch: Any) -> Any:
        """Learn from a `Rollout`, or from a replay's batch. Any result is written back to that replay."""
        raise NotImplementedError

    def held_out(self, batch: Any) -> Metrics:
        """Offline: losses on a batch that is not learned from. With no evaluation, `loss` picks best.ckpt."""
        return {}

    def review(self, batches: Iterator[Any]) -> Metrics:
        """Offline: what is not a mean over the held-out batches, such as a ratio or a picture."""
        return {}

    def anneal(self, progress: float) -> None:
        """Set scheduled values before a round's updates; `progress` is the budget's share spent before it."""
        for optimizer in self.trainer.optimizers:
            follow_schedule(optimizer, self.lr_schedule, progress)

    # What a subclass calls.

    def own_parameters(self) -> list[nn.Parameter]:
        """All but the extensions', which have optimisers of their own."""
        return [param for name, param in self.named_parameters() if not name.startswith("extensions.")]

    def learn(self, step: Callable[..., Metrics], *args: Any) -> Metrics:
        """Run one update, compiled if asked. Its results named `group/name` are averaged and logged.

        For compiling, whatever `step` reads that changes between calls must be a tensor or an argument.
        """
        results = (self._compiled_steps(step) if self.compile_update else step)(*args)
        self.meter.add({name: value for name, value in results.items() if "/" in name})
        self.clock.updates += 1
        return results

    def minimize(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
        """The one place where a gradient is taken, averaged over ranks, clipped and applied.

        Extensions add their penalties here. Returns the loss without them, detached.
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
        grads = torch.autograd.grad(total, params, allow_unused=True, materialize_grads=True)
        grads = tuple(self.clock.ranks.mean_each(grads))
        excess = None
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
            excess = (norm / self.max_grad_norm).clamp(min=1)
        if isinstance(optimizer, TraceableOptimizer):
            optimizer.apply(grads, excess)
        else:
            optimizer.zero_grad()  # A weight that was frozen since would move by its last gradient.
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad if excess is None else grad / excess
            optimizer.step()
        return loss.detach()

    def restart(self, module: nn.Module, fresh: nn.Module) -> None:
        """Give a network rank 0's `fresh` weights, in place, and have the optimisers forget its past."""
        module.load_state_dict(self.clock.ranks.gather(fresh.state_dict())[0])
        for optimizer in self.trainer.optimizers:
            for param in module.parameters():
                optimizer.state.pop(param, None)

    def report(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log values at a step, by default the present one. `self.log` is slow and rounds large steps."""
        step = self.clock.step if step is None else step
        metrics = {name: float(value) for name, value in metrics.items()}
        self.clock.latest.update(metrics)
        for listener in self.listeners:
            listener(metrics, step)
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, step=step)

    # The loop.

    @property
    def _extensions(self) -> dict[str, Extension]:
        return self.extensions._modules  # type: ignore[return-value]

    @property
    def built_for(self) -> Spaces | None:
        """The spaces of the networks, if there are any yet."""
        return None if getattr(self, "policy", None) is None else self.policy.spaces

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        """The budget ends a run. This is the only hook before Lightning warns of an unset `max_epochs`."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None and trainer.fit_loop.max_epochs is None:
            trainer.fit_loop.max_epochs = 1000  # Its own default. A run is one epoch.

    def configure_callbacks(self) -> list[Callback]:
        # Lightning would replace the trainer's own callbacks of these classes.
        kinds = map(pkgutil.resolve_name, DEFAULT_CALLBACKS)
        return [kind() for kind in kinds if not any(isinstance(x, kind) for x in self.trainer.callbacks)]

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        data = self.trainer.datamodule
        self.clock = data.clock
        if reason := self.refusal(data.spaces):
            raise ConfigError(f"{type(self).__name__} cannot serve {data.spaces.action.space}: {reason}")
        for extension in self._extensions.values():
            self._unbuilt.setdefault(extension, {name for name, _ in extension.named_children()})
        if self.built_for is None:
            self._build_for(data)
        elif not self.built_for.same_as(data.spaces):
            raise ConfigError(f"This {type(self).__name__} was built for an environment with other spaces.")
        self.policy.spaces = data.spaces  # The order of a flat mask may differ.
        for extension in self._extensions.values():
            if reason := extension.refusal(self):
                raise ConfigError(f"{extension.name} cannot extend {type(self).__name__}: {reason}")
            extension.build(self)
        self._compiled_steps = CompiledSteps()
        if isinstance(self.trainer.strategy, DDPStrategy):
            # torch's wrapper expects one `backward` per `forward`. `minimize` averages the gradients instead.
            self.trainer.strategy.configure_ddp = lambda: None  # type: ignore[method-assign]

    def _build_for(self, data: Any) -> None:
        try:
            self.build(data.spaces)
        except ConfigError as error:
            # An encoder may have been written for format 1's guess at pictures.
            if not (self.policy_options["encoder"] and data.read_like(self, data.spaces.by_shorter_ends())):
                raise
            try:
                self.build(data.spaces)
            except ConfigError:
                raise error from error.__cause__
            notice_once(
                "The encoder does not take two equal sides as the picture, so it gets the shapes "
                f"{self.policy.preprocess.shapes}. Choose a reading with --model.images."
            )
        self._modes.note_built(self)
        for remark in self.policy.preprocess.remarks() if self.policy_options["encoder"] else ():
            notice_once(remark)

    def _rebuild(self) -> None:
        """Lightning opens a checkpoint only after `setup`, and its parts may be in another order."""
        for extension in self._extensions.values():
            for name in dict(extension.named_children()).keys() - self._unbuilt[extension]:
                delattr(extension, name)
        self.policy = None  # type: ignore[assignment]  # Deleting it would change the parameters' order.
        self.setup("fit")

    def on_fit_start(self) -> None:
        # Target networks and frozen backbones are meant to be, and `Modes` sees to the rest.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode", module="lightning")
        if self.clock.ranks.size > 1:  # Networks that were built before `fit` were not seeded by it.
            for part in (*self.parameters(), *self.buffers()):
                torch.distributed.broadcast(in_order := part.detach().contiguous(), 0)
                part.detach().copy_(in_order)
        for optimizer in self.trainer.optimizers:
            prefer_changed_options(optimizer)
        states, self._extension_states = self._extension_states, {}
        for name, extension in self._extensions.items():
            extension.optimizers = extension.configure_optimizers()
            for optimizer in extension.optimizers:
                prefer_changed_options(optimizer)
            if name in states:
                extension.restore(states[name]["snapshot"])
                for optimizer, state in zip(extension.optimizers, states[name]["optimizers"], strict=True):
                    optimizer.load_state_dict(state)

    def on_train_start(self) -> None:
        self._modes.take_over(self)

    def training_step(self, batch: Round, batch_idx: int) -> None:
        rollout, earlier = batch.rollout, self.clock.updates
        progress = min((self.clock.step - batch.steps) / self.clock.budget, 1.0)
        with self.clock.timing("update"):
            self.anneal(progress)
            for optimizer in self.trainer.optimizers if self.lr_schedule != "constant" else ():
                settle_rates(optimizer)
            if self._modes:
                self._learn_in_modes(batch, progress)
            else:
                self._learn_from(batch, progress)
            self._share_buffers()
            self._check_finite(self.meter.settle())
        if rollout is None and self.clock.updates != earlier + batch.updates:
            raise TrainingError(
                f"On a data set the budget counts updates, so {type(self).__name__}.update must call `learn` "
                "once per batch."
            )
        # Makes `global_step` count rounds; Lightning's own ModelCheckpoint never saves while it stays at 0.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        if self.clock.over:
            self.trainer.should_stop = True

    def on_train_batch_end(self, *args: Any) -> None:
        self._modes.rest()  # A callback may have called `train`.
        self.trainer.should_stop = self.clock.ranks.any(self.trainer.should_stop)

    def _learn_from(self, batch: Round, progress: float) -> None:
        if batch.replay is None:
            assert batch.rollout is not None
            self.update(self._rewrite(batch.rollout.to(self.device)))
            # Only now, so that the update saw the inputs that the policy acted on.
            self._observe(batch.rollout)
            return
        if batch.rollout is not None:
            self._observe(batch.rollout)
        for drawn in batch.replay.batches(batch.updates, progress):
            if (result := self.update(self._rewrite(drawn))) is not None:
                batch.replay.write_back(result)

    def _learn_in_modes(self, batch: Round, progress: float) -> None:
        with self._modes.learning(), as_when_acting(self.policy) if self.learns_as_it_acts else nullcontext():
            self._learn_from(batch, progress)
        if self.learns_as_it_acts and batch.rollout and self._modes.keeps_statistics(self.policy.encoder):
            with self._modes.authored():
                self.policy.gather_statistics(batch.rollout.to(self.device))

    def _observe(self, rollout: Rollout) -> None:
        self.policy.preprocess.observe(rollout.obs, self.clock.ranks)
        for extension in self._extensions.values():
            extension.observe(self, rollout)

    def _rewrite(self, batch: Any) -> Any:
        for extension in self._extensions.values():
            batch = extension.rewrite(self, batch)
        return batch

    def _share_buffers(self) -> None:
        """A user's encoder may keep statistics, as batch norm does. So may its copies, in target networks."""
        if self.clock.ranks.size > 1 and self.policy_options["encoder"]:
            encoders = [part for part in self.modules() if type(part) is type(self.policy.encoder)]
            buffers = [part for encoder in encoders for part in encoder.buffers() if part.is_floating_point()]
            for buffer, mean in zip(buffers, self.clock.ranks.mean_each(buffers), strict=True):
                buffer.copy_(mean)

    def _check_finite(self, sums: dict[str, float]) -> None:
        for name, value in sums.items():
            if not math.isfinite(value):
                raise TrainingError(
                    f"{type(self).__name__}'s {name} became {value} at step {self.clock.step:,}. "
                    "Try a lower --model.lr, a --model.max_grad_norm or smaller rewards."
                )

    def describe_run(self) -> dict[str, Any]:
        """The CLI's config; or, from Python, the same form for the model and the data."""
        if self.run_config is not None:
            return self.run_config
        data = self.trainer.datamodule
        return {
            "seed": data.seed,
            "steps": self.clock.budget,
            "model": {"class_path": path_of(type(self)), "init_args": plain(dict(self.hparams))},
            "data": {name: value for name, value in data.options.items() if name not in ("seed", "steps")},
            "runners": asdict(data.runners),
        }

    def _add_ons(self) -> list[str]:
        """The sections that are off by default, change what is learned, and have a callback in this run."""
        present = {base.__name__ for callback in self.trainer.callbacks for base in type(callback).__mro__}
        optional = {key: part for key, part in CALLBACKS.items() if part.switches and part.learning}
        return [key for key, part in optional.items() if part.name in present]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, value in checkpoint["state_dict"].items():
            if isinstance(value, Tensor) and name.startswith("policy.") and not value.isfinite().all():
                raise TrainingError(f"The weights {name} are not finite at step {self.clock.step:,}.")
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["step"], checkpoint["env_steps"] = self.clock.step, self.clock.env_steps
        checkpoint["policy"] = self.policy.describe()
        checkpoint["policy_options"] = plain(self.policy_options)
        checkpoint["config"], checkpoint["add_ons"] = self.describe_run(), self._add_ons()
        if self.clock.offline:
            checkpoint["dataset"] = self.trainer.datamodule.table.fingerprint
        checkpoint["meter"] = self.meter.state_dict()
        # Modules keep what belongs to a rank's own environments as extra state.
        extra = {
            name: part for name, part in checkpoint["state_dict"].items() if name.endswith("_extra_state")
        }
        checkpoint["extra_states"] = self.clock.ranks.gather_at_first(extra)[1:]
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(dict(self.hparams))
        if "optimizer_states" in checkpoint:
            states = {
                name: {"snapshot": part.snapshot(), "optimizers": [o.state_dict() for o in part.optimizers]}
                for name, part in self._extensions.items()
            }
            checkpoint["extensions"] = self.clock.ranks.gather_at_first(states)
        else:
            # Lightning adds the datamodule, and so the replay, even when asked for weights only.
            checkpoint.pop(type(self.trainer.datamodule).__qualname__, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "policy"):  # `load_from_checkpoint`, with no trainer.
            # A callback may have added some, which are not among the arguments.
            self.policy_options = checkpoint["policy_options"] | self.policy_options
            self.build(Spaces.from_description(checkpoint["policy"]["spaces"]))
            self._modes.note_built(self)
            weights, mine = checkpoint["state_dict"].items(), set(self.state_dict())
            checkpoint["state_dict"] = {
                k: v for k, v in weights if k in mine or not k.startswith("extensions.")
            }
        elif lost := [key for key in checkpoint["add_ons"] if key not in self._add_ons()]:
            # Its last task weights or factors would otherwise stay for good.
            section = CALLBACKS[lost[0]]
            raise ConfigError(
                f"A resumed run cannot turn off --{lost[0]}.{section.example} (from Python, "
                f"{section.name}). Give it again; or start a new run, with --init_from to keep the "
                "weights."
            )
        saved = Spaces.from_description(checkpoint["policy"]["spaces"])
        if self._trainer is not None and self.trainer.datamodule.read_like(self, saved):
            self._rebuild()
        if not saved.same_as(now := self.policy.spaces):
            raise ConfigError(
                f"The environment's spaces have changed. The checkpoint has {saved.summary()}; now they are "
                f"{now.summary()}. Start a new run, with --init_from to keep the weights that fit."
            )
        self.policy.spaces = replace(now, heeds_masks=now.heeds_masks and saved.heeds_masks)
        self.meter.load_state_dict(checkpoint["meter"])
        if 0 < self.global_rank <= len(checkpoint["extra_states"]):
            checkpoint["state_dict"].update(checkpoint["extra_states"][self.global_rank - 1])
        if self.global_rank < len(checkpoint.get("extensions", ())):
            # Copied, since a checkpoint's tensors are mapped from its file.
            self._extension_states = copy.deepcopy(checkpoint["extensions"][self.global_rank])
        # The clock says where the run stands. Lightning's own counters would call a stopped epoch done.
        checkpoint.pop("loops", None)
