"""The one rollout loop: a policy acts in a batch of environments.

TorchRL's collector builds several TensorDicts per step, which costs four times what CartPole and a small
policy do together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.backend.compilation import Compiled
from lightning_rl.backend.pulse import PULSE
from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.episodes import EpisodeTracker
from lightning_rl.data.collect.resident import ResidentTracker, first_fault, mean_reports
from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.envs.reading import forbidden, has_options
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.functional.tensors import each, move, stack, to_arrays, to_tensors
from lightning_rl.spaces import MASK

# Steps, over all copies, that end a round of whole episodes in an environment that never ends.
MAX_ROUND_STEPS = 100_000
# What the tensors of one step of a batch take beside their numbers, until the round stacks them.
BYTES_PER_STEP = 4000


class Collector:
    #: Steps into the current `collect`, the one under way included, so that an error can name its step.
    steps_taken = 0
    _tasks: TaskMix | None = None

    def __init__(self, envs: EnvBatch, policy: Policy, compiled: bool = False) -> None:
        if envs.unread_mask and policy.spaces.expects_no_mask:
            raise ConfigError(
                f"This environment's mask would be ignored. {envs.unread_mask}, or pass "
                "--data.action_masks false."
            )
        self.envs, self.policy, self._device = envs, policy, policy.device
        self._moves = self._device != torch.device(envs.device)
        self.state = policy.initial_state(envs.num_envs)
        # For a small network, dispatching each operation costs far more than computing it, so compiling pays.
        # Waking other threads for one step's elementwise work would only slow it.
        alone: dict[str, Any] = {"cpp.threads": 1}
        compiled = compiled and policy.compiles
        self._usual = Compiled(self._forward, "acting", **alone) if compiled else self._forward

    def begin(self, seed: int) -> None:
        """Start new episodes."""
        count = self.envs.num_envs
        self.obs = self.envs.reset(seed)
        self.first = torch.ones(count, dtype=torch.bool, device=self.envs.device)
        self.tracker, self.state = self._new_tracker(), self.policy.initial_state(count)

    def _new_tracker(self) -> EpisodeTracker | ResidentTracker:
        return ResidentTracker(self.envs) if self.envs.resident else EpisodeTracker(self.envs.num_envs)

    def start(self, seed: int, tasks: TaskMix | None, saved: dict[str, Any] | None) -> int:
        """Begin training from `seed`, or go on from a snapshot. Returns how many episodes were lost."""
        envs, lost = self.envs, list(range(self.envs.num_envs))
        self.assign(tasks)
        if saved is None:
            self.begin(seed)
        else:
            self.obs, self.first, lost = envs.load_state_dict(
                saved["envs"] if envs.resident else to_arrays(saved["envs"])
            )
            self.state = move(saved["state"], self._device)
        if len(lost) == envs.num_envs:
            envs.stagger(seed)
        self.tracker = self._new_tracker()
        if saved is not None:
            self.tracker.load_state_dict(saved["episodes"], lost)
        return len(lost)

    def assign(self, tasks: TaskMix | None) -> None:
        """Have each copy draw from these tasks, from its next reset on."""
        if tasks is not None and tasks != self._tasks:
            self.envs.assign(tasks)
            self._tasks = tasks

    @torch.no_grad()
    def collect(
        self, steps: int = 0, episodes: int = 0, random_steps: int = 0, deterministic: bool = False
    ) -> Rollout:
        """`steps` steps of every copy, or as many as it takes for `episodes` episodes to end.

        The first `random_steps` steps act uniformly at random.
        """
        envs, state, acted, results = self.envs, self.state, [], []
        for t in range(steps or MAX_ROUND_STEPS // envs.num_envs + 1):
            self.steps_taken = (t + 1) * envs.num_envs
            flat, *action = self._act(deterministic, random=t < random_steps)
            acted.append(
                (self.obs, self.first, flat, {name: self.state[name] for name in self.policy.recorded})
            )
            results.append(step := envs.step(action))
            self.obs, self.first = step.obs, step.first
            PULSE.beats += 1
            if episodes:
                episodes -= min(episodes, int(((step.terminated | step.truncated) & step.valid).sum()))
                if not episodes:
                    break
        obs, first, flat, recorded = map(stack, zip(*acted, strict=True))
        next_obs, reward, terminated, truncated, valid = map(stack, list(zip(*results, strict=True))[:5])
        state, recorded = move((state, recorded), envs.device) if self._moves else (state, recorded)
        rollout = Rollout(
            obs, flat, reward.float(), next_obs, terminated, truncated, first, valid, state, [], recorded
        )
        if any(step.unseen is not None for step in results):
            _stand_in_for_finals(rollout, results)
        if envs.resident:
            if (fault := first_fault(rollout, self.policy.spaces)) is not None:
                self.steps_taken = (fault[0] + 1) * envs.num_envs
                raise fault[1]
            rollout.reports = mean_reports(results)
        rollout.episodes, rollout.task, rollout.position, rollout.carried = self.tracker.follow(
            rollout, reward, results, with_tasks=self._tasks is not None
        )
        return rollout

    def _act(self, deterministic: bool, random: bool) -> Sequence[Tensor]:
        """The flat action, then the environment's by leaf."""
        inputs = (self.first, *self.obs.values(), *self.state.values())
        forward = self._forward if random else self._usual
        outputs = forward(deterministic, random, *(move(inputs, self._device) if self._moves else inputs))
        if count := len(self.state):
            outputs, self.state = outputs[:-count], dict(zip(self.state, outputs[-count:], strict=True))
        actions = move(tuple(outputs), self.envs.device) if self._moves else outputs
        if not self.envs.resident:
            self._check(actions[0])
        return actions

    def _forward(self, deterministic: bool, random: bool, first: Tensor, *inputs: Tensor) -> list[Tensor]:
        """In and out as flat lists, which a compiled graph takes fastest."""
        obs = dict(zip(self.policy.spaces.fields, inputs, strict=False))
        state = dict(zip(self.state, inputs[len(obs) :], strict=True))
        flat, state = self.policy.act(obs, state, first, deterministic, random)
        return [flat, *self.policy.action_map(flat), *(state[name] for name in self.state)]

    def _check(self, flat: Tensor) -> None:
        spaces = self.policy.spaces
        if spaces.continuous and not np.isfinite(flat.numpy(force=True)).all():
            raise TrainingError("the policy's action is not finite. Try a lower --model.lr")
        if spaces.masked:  # A user's own policy or function may not know of masks.
            mask = self.obs[MASK].numpy(force=True)
            wrong = forbidden(spaces, mask, flat.numpy(force=True))
            # After an episode's last step, a mask may allow nothing.
            if wrong.any() and (wrong & has_options(spaces, mask)).any():
                raise TrainingError(
                    "the policy chose an action that the mask forbids. Have it obey the mask, or pass "
                    "--data.action_masks false"
                )

    def snapshot(self) -> dict[str, Any]:
        return {
            "envs": to_tensors(self.envs.state_dict()),
            "episodes": self.tracker.state_dict(),
            "state": each(torch.clone, self.state),
        }

    def close(self) -> None:
        self.envs.close()


def _stand_in_for_finals(rollout: Rollout, steps: Sequence[Step[Tensor]]) -> None:
    """Where the final observation is unseen, the one before it is the best guess at its value."""
    none = torch.zeros_like(rollout.first[0])
    rollout.unseen = torch.stack([none if step.unseen is None else step.unseen for step in steps])
    where = rollout.unseen.nonzero().unbind(1)
    for name, part in rollout.next_obs.items():
        part[where] = rollout.obs[name][where]
