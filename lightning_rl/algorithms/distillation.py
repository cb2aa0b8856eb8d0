"""Distillation on the student's own states, as in DAgger (Ross et al., arXiv 1011.0686)."""

import copy
import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.algorithms.minibatches import Batch, shuffled, unroll
from lightning_rl.config.schema import Count, Positive, Repeats, UsedWith, between, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.core.run import run_of
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.functional.losses import weighted_mean
from lightning_rl.functional.tensors import State, move
from lightning_rl.networks.mlp import Activation
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.runs.loading import build_policy, load_checkpoint
from lightning_rl.spaces import Spaces


class Teacher:
    """A frozen policy that watches another act. It is no module, so a warm start never replaces it."""

    def __init__(self, checkpoint: dict[str, Any], spaces: Spaces, trust_code: bool) -> None:
        weights = {name: x for name, x in checkpoint["state_dict"].items() if name.startswith("policy.")}
        model = {"class_path": checkpoint["config"]["model"]["class_path"]}
        #: As much of a checkpoint as rebuilds it. Copied, since the tensors are mapped from its file.
        self.saved = copy.deepcopy(
            {"policy": checkpoint["policy"], "state_dict": weights, "config": {"model": model}}
        )
        policy = build_policy(self.saved, trust_code)
        if isinstance(policy, RandomPolicy) or policy.infers_task:
            raise ConfigError("It acts at random or needs a task's context, so it has no action to teach.")
        if policy.spaces.describe()["action"] != spaces.describe()["action"]:
            raise ConfigError(
                f"It acts in {policy.spaces.action.space}, but the environment in {spaces.action.space}. "
                "Give the student the teacher's --data.action_bounds, if it had any."
            )
        seen = spaces.like(policy.spaces).only(policy.needed_spaces.keys or None)
        self.policy = policy.copy_for(seen, "the environment")
        #: After the last step that it saw.
        self.state: State = {}

    @torch.no_grad()
    def label(self, rollout: Rollout) -> Tensor:
        """Its likeliest flat action at each step of the next rollout, as [time, environment, ...]."""
        policy, count = self.policy.to(rollout.action.device), rollout.first.shape[1]
        state, labels = move(self.state, policy.device), []
        if {len(part) for part in state.values()} != {count}:
            state = policy.initial_state(count)
        for t, first in enumerate(rollout.first):
            obs = {name: rollout.obs[name][t] for name in policy.spaces.fields}
            action, state = policy.act(obs, state, first, deterministic=True)
            state = policy.having_taken(state, rollout.action[t])
            labels.append(action)
        self.state = {name: part.clone() for name, part in state.items()}
        return torch.stack(labels)


class Distillation(Algorithm):
    """Trains a student policy to imitate a trained teacher in the states that the student visits.

    The teacher may read keys of the observation that the student does not.

    Args:
        teacher: The teacher's run folder, checkpoint or MLflow run id. The student's checkpoints hold a copy
            of its policy. Default: none, but training needs one.
        trust_code: Allow importing a policy or encoder class that the teacher's checkpoint names.
        lr: Adam's learning rate.
        epochs: The number of passes over each rollout.
        batch_size: The number of steps in a minibatch.
        hidden: The widths of the student's hidden layers.
        activation: The activation function of the hidden layers.
        log_std_init: The log standard deviation of the student's continuous actions, which is not learned.
        recurrent: Give the student a memory, in the form of a GRU.
        memory_size: The size of the GRU's hidden state.
        sequence_length: The number of steps that gradients flow back through the GRU.
        max_grad_norm: Clip the gradient to this norm; null turns clipping off.
        normalize_observations: Standardise Box observations, except images, by their running mean and
            standard deviation.
    """

    fixed_options = Algorithm.fixed_options | {"teacher", "recurrent", "memory_size", "log_std_init"}
    group_options = ("actor_obs",)
    policy: StochasticPolicy

    def __init__(
        self,
        teacher: str | None = None,
        trust_code: bool = False,
        lr: Positive = 1e-3,
        epochs: Repeats = 4,
        batch_size: Count = 128,
        hidden: Sequence[Count] = (64, 64),
        activation: Activation = "elu",
        log_std_init: Annotated[float, between(-20, 5)] = -2.0,
        recurrent: bool = False,
        memory_size: Annotated[Count, UsedWith("recurrent", True)] = 64,
        sequence_length: Annotated[Count, UsedWith("recurrent", True)] = 16,
        max_grad_norm: float | None = 1.0,
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_grad_norm=max_grad_norm, normalize_observations=normalize_observations, **kwargs)
        check_options(Distillation, "model", locals())
        # The labels hold whichever policy acted.
        self.needs = Needs(num_envs=8, round_steps=256, corrects_lag=True)
        self.teacher_run, self.trust_code = teacher, trust_code
        self.lr, self.epochs, self.batch_size = lr, epochs, batch_size
        self.hidden, self.activation, self.log_std_init = hidden, activation, log_std_init
        self.memory_size, self.sequence_length = memory_size * recurrent, sequence_length
        #: There only for training.
        self.teacher: Teacher | None = None
        self._saved_teacher: dict[str, Any] | None = None

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(
            spaces, self.hidden, self.activation, self.log_std_init, self.memory_size, **self.policy_options
        )

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.own_parameters(), self.lr)
        return self.optimizer

    def setup(self, stage: str) -> None:
        if self.teacher_run is None and run_of(self.trainer).fitting:
            raise ConfigError("Distillation needs a trained run to learn from: pass --model.teacher RUN.")
        self._saved_teacher = None
        super().setup(stage)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        saved, run = self._saved_teacher, str(self.teacher_run)
        try:
            checkpoint = saved or load_checkpoint(run, tracking_uri=run_of(self.trainer).tracking_uri)
            self.teacher = Teacher(checkpoint, self.policy.spaces, self.trust_code)
        except (ConfigError, CheckpointError) as error:
            reason = str(error).replace("--trust_code", "--model.trust_code true")
            raise ConfigError(f"--model.teacher {run} cannot teach. {reason}") from error
        if saved and self.global_rank < len(saved["states"]):
            self.teacher.state = copy.deepcopy(saved["states"][self.global_rank])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.teacher is not None and "optimizer_states" in checkpoint:
            states = self.clock.ranks.gather_at_first(move(self.teacher.state, "cpu"))
            checkpoint["teacher"] = self.teacher.saved | {"states": states}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved_teacher = checkpoint.get("teacher")

    def _updates_per_rollout(self, steps: int) -> tuple[int, int]:
        return self.epochs * math.ceil(steps / self.batch_size), min(self.batch_size, steps)

    def update(self, batch: Rollout) -> None:
        assert self.teacher is not None
        data: Batch = {"label": self.teacher.label(batch), "weight": batch.valid.float()}
        if self.memory_size:
            seen = self.policy.encode_rollout(batch)
            obs, data = seen.obs, data | {"memory": seen.memory, "first": batch.first}
        else:
            obs = self.policy.stack_rollout(batch)[0]
        data["obs"] = {name: obs[name] for name in self.policy.needed_spaces.fields}
        for minibatch in shuffled(data, self.epochs, self.batch_size, self.sequence_length):
            self.learn(self.step, minibatch)

    def step(self, batch: Batch) -> Metrics:
        if self.memory_size:
            features, batch = unroll(self.policy, batch)
        else:
            features = self.policy.encode(batch["obs"])
        pi, count = self.policy.distribution(features, batch["obs"]), self.policy.continuous
        numbers, choices = batch["label"][:, :count], batch["label"][:, count:].long().unsqueeze(-1)
        errors = [(pi.mean - numbers).square()] if count else []
        errors += [-pi.log_probs.gather(-1, choices).squeeze(-1)] if pi.discrete else []
        loss = weighted_mean(torch.cat(errors, -1).mean(-1), batch["weight"])
        return {"loss/actor": self.minimize(loss, self.optimizer)}
