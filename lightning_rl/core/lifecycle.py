"""An algorithm outside its rounds: building its networks, and saving and restoring them."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_rl.backend.allocator import keep_freed_memory
from lightning_rl.backend.compiled_steps import CompiledSteps
from lightning_rl.backend.lightning_internals import count_rounds, find_last_checkpoint, has_trainer
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.config.schema import flag
from lightning_rl.core import groups
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.description import check_resume, describe
from lightning_rl.core.extension import Extension
from lightning_rl.core.gradients import GRADIENT_HOOKS, Clipping
from lightning_rl.core.groups import Groups
from lightning_rl.core.meter import Meter
from lightning_rl.core.modes import Modes
from lightning_rl.core.optimizer_state import make_resumable
from lightning_rl.core.perception import Perception
from lightning_rl.core.policy import Policy
from lightning_rl.core.reporting import Reporting
from lightning_rl.core.run import DataSource, Run, run_of
from lightning_rl.core.sizing import within_memory
from lightning_rl.core.state_keys import data_key, from_stored_keys, stored_name, to_stored_keys
from lightning_rl.core.trainer import callbacks_of, overridden
from lightning_rl.errors import CheckpointError, ConfigError, TrainingError, notice_once
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces
from lightning_rl.version import FORMAT_VERSION


class Lifecycle(Reporting):
    """The half of `Algorithm` that Lightning calls before, between and after rounds."""

    policy: Policy
    #: What every policy's constructor takes.
    policy_options: dict[str, Any]
    fixed_options: ClassVar[frozenset[str]]
    #: Which of `actor_obs` and `critic_obs` it serves.
    group_options: ClassVar[tuple[str, ...]] = ()
    #: The groups that the options name, and those that the networks read.
    asked_groups: Groups
    observation_groups: Groups

    def __init__(self) -> None:
        super().__init__()
        self.extensions = nn.ModuleDict()
        self.meter = Meter()
        #: The run's options, kept in its checkpoints.
        self.run_config: dict[str, Any] | None = None
        self._modes, self._compiled_steps = Modes(), CompiledSteps()
        self._extension_states: dict[str, Any] = {}
        #: The modules that each extension had before it was first built.
        self._unbuilt: dict[Extension, set[str]] = {}
        #: The trainer's clipping, which prevails over `max_grad_norm`; and the hooks that want gradients.
        self._clipping: Clipping | None = None
        self._gradient_hooks: list[str] = []
        #: The step of the weights, if they were loaded for something else than `fit`.
        self.loaded_step: int | None = None
        #: A checkpoint's, which prevail over any default.
        self._stored_groups: Groups | None = None

    @property
    def _extensions(self) -> Mapping[str, Extension]:
        return cast(Mapping[str, Extension], self.extensions)

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        """Return why the algorithm cannot work with these spaces and which one can, or None if it can.

        Args:
            spaces: The `kit.Spaces` of the environment or data set.
        """
        return None

    def build(self, spaces: Spaces) -> None:
        """Create `self.policy` and the other networks.

        Args:
            spaces: The `kit.Spaces` of the environment or data set.
        """
        raise NotImplementedError

    def perceptions(self) -> list[Perception]:
        """The parts that read raw observations, each through a normaliser of its own."""
        return [self.policy]

    def _use_groups(self, chosen: Groups) -> None:
        self.observation_groups = chosen
        self.policy_options.pop("actor_obs", None)
        self.policy_options |= {"actor_obs": chosen.actor_obs} if chosen.actor_obs else {}

    def build_as_partner(self, spaces: Spaces) -> None:
        """In place of `setup`, which Lightning calls only on the leader."""
        self._use_groups(self.asked_groups.or_usual(spaces, self.group_options))
        self.build(spaces)
        self._modes.note_built(self)

    def terms_for_partners(self) -> tuple[Clipping | None, list[str]]:
        return self._clipping, self._gradient_hooks

    def start_as_partner(self, leader: "Lifecycle") -> None:
        self._clipping, self._gradient_hooks = leader.terms_for_partners()
        self._modes.take_over(self)

    @property
    def built_for(self) -> Spaces | None:
        """The spaces of the networks, if there are any yet."""
        return None if getattr(self, "policy", None) is None else self.policy.spaces

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """The only hook before Lightning checks its settings and looks for a checkpoint."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            self.automatic_optimization = True  # Until `setup`, or it would refuse `gradient_clip_val`.
            trainer.fit_loop.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
            find_last_checkpoint(trainer, Path(trainer.default_root_dir, "checkpoints", "last.ckpt"))

    def setup(self, stage: str) -> None:
        run, self.automatic_optimization = run_of(self.trainer), False
        if run.fitting:
            self.loaded_step, self._unreported = None, {}
        elif run.built:
            return
        elif (earlier := getattr(self, "clock", run.clock)) is not run.clock:
            run.clock.load_state_dict(earlier.state_dict())
        self.clock = run.clock
        run.ready.emit()
        for name, _ in sorted(self._extensions.items(), key=lambda entry: entry[1].precedence):
            self.extensions[name] = self.extensions.pop(name)
        with within_memory(run):
            self._build_all(run)
        run.built = True
        if isinstance(self.trainer.strategy, DDPStrategy):
            # torch's wrapper expects one `backward` per `forward`. `minimize` averages the gradients instead.
            self.trainer.strategy.configure_ddp = lambda: None  # type: ignore[method-assign]

    def _build_all(self, run: Run) -> None:
        data, name = run.data, type(self).__name__
        if reason := self.refusal(data.spaces):
            raise ConfigError(f"{name} cannot serve {data.spaces.action.space}: {reason}")
        for extension in self._extensions.values():
            extension.host_algorithm = (run.algorithm,)
            self._unbuilt.setdefault(extension, {name for name, _ in extension.named_children()})
        if self.built_for is None:
            self._build_with_groups(data)
        elif not self.built_for.same_as(data.spaces):
            raise ConfigError(f"This {name} was built for an environment with other spaces.")
        self.policy.spaces = data.spaces  # The order of a flat mask may differ.
        for extension in self._extensions.values():
            if reason := extension.refusal(run.algorithm):
                raise ConfigError(f"{extension.name} cannot extend {name}: {reason}")
            extension.build(run.algorithm)
        self._compiled_steps = CompiledSteps()

    def _build_with_groups(self, data: DataSource) -> None:
        plainly = self._stored_groups or self.asked_groups
        usual = self._stored_groups or self.asked_groups.or_usual(data.spaces, self.group_options)
        try:
            self._use_groups(usual)
            self._build_for(data)
        except (ConfigError, TypeError):
            # A default must not stop a run whose encoder, VAE or own policy needs the whole observation.
            if usual == plainly or plainly.apart:
                raise
            self._use_groups(plainly)
            self._build_for(data)

    def _build_for(self, data: DataSource) -> None:
        try:
            self.build(data.spaces)
        except ConfigError as error:
            # An encoder may have been written for format 1's guess at pictures.
            if not (self.policy_options["encoder"] and data.read_like(data.spaces.by_shorter_ends())):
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

    def _rebuild(self, run: Run) -> None:
        """Lightning opens a checkpoint only after `setup`, and its parts may be in another order."""
        for extension in self._extensions.values():
            for name in dict(extension.named_children()).keys() - self._unbuilt[extension]:
                delattr(extension, name)
        self.policy = None  # type: ignore[assignment]  # Deleting it would change the parameters' order.
        self._build_all(run)

    def on_fit_start(self) -> None:
        keep_freed_memory()
        remarks = groups.remarks(
            self.policy.spaces, self.asked_groups, self.observation_groups, type(self).__name__
        )
        for remark in () if self.clock.ranks.rank else (*remarks, *self.policy.loading_remarks()):
            notice_once(remark)
        limit, by_value = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm == "value"
        self._clipping = Clipping(limit, by_value) if limit else None
        self._gradient_hooks = overridden(self.trainer, GRADIENT_HOOKS)
        # Target networks and frozen backbones are meant to be, and `Modes` sees to the rest.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode", module="lightning")
        if self.clock.ranks.size > 1:  # Networks that were built before `fit` were not seeded by it.
            for part in (*self.parameters(), *self.buffers()):
                torch.distributed.broadcast(in_order := part.detach().contiguous(), 0)
                part.detach().copy_(in_order)
        for optimizer in self.trainer.optimizers:
            make_resumable(optimizer, self)
        states, self._extension_states = self._extension_states, {}
        for name, extension in self._extensions.items():
            extension.optimizers = extension.configure_optimizers()
            for optimizer in extension.optimizers:
                make_resumable(optimizer, self)
            if name in states:
                extension.restore(states[name]["snapshot"])
                extension.carried_numbers = states[name].get("carried", {})
                for optimizer, state in zip(extension.optimizers, states[name]["optimizers"], strict=True):
                    optimizer.load_state_dict(state)

    def describe_run(self) -> dict[str, Any]:
        """The CLI's config; or, from Python, the same form."""
        return describe(run_of(self.trainer)) if self.run_config is None else self.run_config

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, value in checkpoint["state_dict"].items():
            if isinstance(value, Tensor) and name.startswith("policy.") and not value.isfinite().all():
                raise TrainingError(f"The weights {name} are not finite at step {self.clock.step:,}.")
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["step"], checkpoint["env_steps"] = self.clock.step, self.clock.env_steps
        checkpoint["policy"] = self.policy.describe()
        checkpoint["policy_options"] = plain(self.policy_options)
        checkpoint["groups"] = self.observation_groups._asdict()
        run, checkpoint["config"] = run_of(self.trainer), self.describe_run()
        checkpoint["add_ons"] = [key for key in CALLBACKS if key in run.add_ons]
        run.data.stamp(checkpoint)
        if run.roster is not None:
            checkpoint["agents"] = run.roster.describe()
        checkpoint["meter"] = self.meter.state_dict()
        checkpoint["unreported"] = {name: (at, float(x)) for name, (at, x) in self._unreported.items()}
        to_stored_keys(checkpoint, run.data, callbacks_of(self.trainer))
        if (result := run.validating) and result.state is not None and result.step != self.clock.step:
            # An evaluation in the background. Of its step, only the weights are left.
            checkpoint |= {"state_dict": result.state, "step": result.step}
            checkpoint["env_steps"] = 0 if self.clock.offline else result.step
            checkpoint.pop("optimizer_states", None)
        # Modules keep what belongs to a rank's own environments as extra state.
        extra = {
            name: part for name, part in checkpoint["state_dict"].items() if name.endswith("_extra_state")
        }
        checkpoint["extra_states"] = self.clock.ranks.gather_at_first(extra)[1:]
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(dict(self.hparams))
        if "optimizer_states" in checkpoint:
            states = {
                name: {"snapshot": part.snapshot(), "optimizers": [o.state_dict() for o in part.optimizers]}
                | {"carried": part.carried_numbers}
                for name, part in self._extensions.items()
            }
            checkpoint["extensions"] = self.clock.ranks.gather_at_first(states)
        else:
            # Lightning adds the datamodule, and so the replay, even when asked for weights only.
            checkpoint.pop(stored_name(run.data), None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Spaces.from_description(checkpoint["policy"]["spaces"])
        self._stored_groups = Groups(**checkpoint.get("groups", {}))
        if self.built_for is None:  # `load_from_checkpoint`, with no trainer.
            # A callback may have added some, which are not among the arguments.
            self.policy_options = checkpoint["policy_options"] | self.policy_options
            self._use_groups(self._stored_groups)
            self.build(saved)
            self._modes.note_built(self)
            self._take_only_weights(checkpoint)
        elif has_trainer(self):
            run = run_of(self.trainer)
            (self._prepare_to_resume if run.fitting else self._prepare_to_play)(run, checkpoint, saved)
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

    def _take_only_weights(self, checkpoint: dict[str, Any]) -> None:
        """Of the extensions, those that both have."""
        theirs, mine = checkpoint["state_dict"], self.state_dict()
        weights = {k: v for k, v in mine.items() if k.startswith("extensions.")} | theirs
        checkpoint["state_dict"] = {
            k: v for k, v in weights.items() if k in mine or not k.startswith("extensions.")
        }
        self.loaded_step = checkpoint["step"]

    def _prepare_to_play(self, run: Run, checkpoint: dict[str, Any], saved: Spaces) -> None:
        own, self.policy_options = self.policy_options, checkpoint["policy_options"] | self.policy_options
        regrouped = self.observation_groups != self._stored_groups
        if run.data.read_like(saved) or own.keys() != self.policy_options.keys() or regrouped:
            self._rebuild(run)
        self._take_only_weights(checkpoint)
        checkpoint.pop(data_key(checkpoint) or "", None)
        checkpoint.pop("extensions", None)
        others = {part.state_key for part in callbacks_of(self.trainer) if not isinstance(part, RunCallback)}
        checkpoint["callbacks"] = {k: v for k, v in checkpoint.get("callbacks", {}).items() if k in others}

    def _prepare_to_resume(self, run: Run, checkpoint: dict[str, Any], saved: Spaces) -> None:
        if lost := next((key for key in checkpoint["add_ons"] if key not in run.add_ons), None):
            # Its last task weights or factors would otherwise stay for good.
            raise ConfigError(
                f"A resumed run cannot turn off {flag(lost, CALLBACKS[lost].example)} (from Python, "
                f"{CALLBACKS[lost].name}). Give it again; or start a new run, with --init_from to keep "
                "the weights."
            )
        if "optimizer_states" not in checkpoint:
            raise CheckpointError(
                f"{self.trainer.ckpt_path} holds only weights. Start a new run from it with WarmStart."
            )
        if self.run_config is None:  # The command line has compared them already.
            check_resume(run, checkpoint)
        from_stored_keys(checkpoint, run.data, callbacks_of(self.trainer))
        count_rounds(self.trainer, checkpoint["global_step"] - self.trainer.global_step)
        self._unreported = dict(checkpoint.get("unreported", {}))
        if run.data.read_like(saved) or self.observation_groups != self._stored_groups:
            self._rebuild(run)
