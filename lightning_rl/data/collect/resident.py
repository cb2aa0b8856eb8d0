"""Checks and episode statistics for a batch whose tensors stay on its device. Both look at whole rollouts."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core.batches import Episode, Rollout
from lightning_rl.data.collect.episodes import REWARD_CHANGE
from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.envs.infos import SUCCESS
from lightning_rl.envs.reading import LOG_PREFIX, EnvironmentFault
from lightning_rl.envs.scores import BENEATH, SCORE
from lightning_rl.errors import TrainingError, notice_once
from lightning_rl.functional.tensors import move
from lightning_rl.spaces import MASK, Spaces, label

#: The rows of `ResidentTracker.sums`. Each log then adds its sum and its count.
RETURN, LENGTH, CHANGES, MIDWAY, LOGS = range(5)


def first_fault(rollout: Rollout, spaces: Spaces) -> tuple[int, TrainingError] | None:
    """The earliest step with a value that cannot be learned from, and the error for it."""
    floats = [x for x in (*rollout.obs.values(), *rollout.next_obs.values()) if x.is_floating_point()]
    total = torch.stack([part.sum() for part in (*floats, rollout.action, rollout.reward)]).sum()
    if not (spaces.masked or any(leaf.kind == "discrete" for leaf in spaces.inputs)) and total.isfinite():
        return None
    # In the order in which a step makes them, so that a cause is named before its effects.
    suspects = _observed(rollout.obs, spaces)
    if spaces.masked:
        chosen = (
            rollout.action[..., spaces.continuous :].long()
            + rollout.action.new_tensor(spaces.choice_starts).long()
        )
        allowed = rollout.obs[MASK].gather(-1, chosen) | ~rollout.valid.unsqueeze(-1)
        suspects.append((allowed, chosen, "the action mask of copy {} forbids the policy's choice"))
    suspects += [(rollout.action.isfinite(), rollout.action, "")]
    suspects += [(rollout.reward.isfinite(), rollout.reward, "the reward of copy {} holds {}")]
    suspects += _observed(rollout.next_obs, spaces)
    bad = torch.stack([~good.flatten(1).all(1) for good, _, _ in suspects], 1)
    if not bad.any():
        return None
    step, which = bad.nonzero()[0].tolist()
    good, values, message = suspects[which]
    where = tuple((~good[step]).nonzero()[0].tolist())
    if not message:
        return step, TrainingError("the policy's action is not finite. Try a lower --model.lr")
    return step, EnvironmentFault(message.format(where[0], values[step][where].item()))


def _observed(obs: dict[str, Tensor], spaces: Spaces) -> list[tuple[Tensor, Tensor, str]]:
    """Each leaf's good values, the leaf, and what to say of another."""
    suspects = []
    for leaf in spaces.inputs:
        part, what = obs[leaf.name], label(leaf.path).replace("{", "{{").replace("}", "}}")
        if leaf.kind == "discrete":
            good = (part >= part.new_tensor(leaf.low)) & (part <= part.new_tensor(leaf.high))
            suspects.append((good, part, f"the {what} of copy {{}} holds {{}} outside its space"))
        elif part.is_floating_point():
            suspects.append((part.isfinite(), part, f"the {what} of copy {{}} holds {{}}"))
    return suspects


def mean_reports(steps: Sequence[Step[Tensor]]) -> dict[str, float]:
    """Of a simulator's own log. An entry about the episodes that just ended may be NaN when none did."""
    entries: dict[str, list[Any]] = defaultdict(list)
    for step in steps:
        for name, value in step.reports.items():
            entries[name].append(value)
    tensors = [x for values in entries.values() for x in values if isinstance(x, Tensor)]
    read = iter(torch.stack([x.to(steps[0].reward.device) for x in tensors]).tolist() if tensors else ())
    means = {}
    for name, values in entries.items():
        numbers = [next(read) if isinstance(x, Tensor) else x for x in values]
        if finite := list(filter(math.isfinite, numbers)):
            means[name] = sum(finite) / len(finite)
    return means


class ResidentTracker:
    """As `EpisodeTracker`, with a column for each copy. Only the episodes that have ended are read back."""

    def __init__(self, envs: EnvBatch) -> None:
        self.names: list[str] = []
        self.sums = torch.zeros(LOGS, envs.num_envs, dtype=torch.float64, device=envs.device)
        #: Each log's maximum, and the latest reward.
        self.tops, self.last = self.sums[:0], self.sums[RETURN].clone()
        if envs.midway is not None:
            self.sums[MIDWAY] = envs.midway

    def follow(
        self, rollout: Rollout, reward: Tensor, steps: Sequence[Step[Tensor]], with_tasks: bool
    ) -> tuple[list[Episode], None, None, None]:
        valid, done, nan = rollout.valid, rollout.done, torch.full_like(self.last, torch.nan)
        given = dict.fromkeys(name for step in steps for name in step.logs)
        logs = {name: torch.stack([step.logs.get(name, nan) for step in steps]) for name in given}
        score = self._scores(reward.double(), logs)
        self._add_logs([name for name in logs if name not in self.names])
        changed = (score - torch.cat([self.last[None], score[:-1]])).abs() >= REWARD_CHANGE
        columns = [score, torch.ones_like(score), changed & ~rollout.first, torch.zeros_like(score)]
        values = [logs.get(name, nan.expand_as(score)) for name in self.names]
        columns += [part for x in values for part in (x.nan_to_num(), ~x.isnan())]
        sums, self.last = torch.stack(columns, 1) * valid.unsqueeze(1), score[-1]
        tops = torch.stack(values, 1) if values else sums[:, :0]
        for t, ended in enumerate(done.unbind()):
            self.sums = sums[t].add_(self.sums).masked_fill(ended, 0)
            if values:
                tops[t] = torch.fmax(tops[t], self.tops)
                self.tops = tops[t].masked_fill(ended, torch.nan)
        time, env = (done & valid & (sums[:, MIDWAY] == 0)).nonzero().unbind(1)
        success = values[self.names.index(SUCCESS)] if SUCCESS in self.names else score
        about = torch.stack([env, rollout.terminated[time, env], success[time, env].nan_to_num()], 1)
        table = torch.cat([about, sums[time, :, env], tops[time, :, env]], 1).tolist()
        reasons = ("time_limit", "terminated")
        return [self._episode(int(x[0]), reasons[int(x[1])], x[2], x[3:]) for x in table], None, None, None

    @staticmethod
    def _scores(reward: Tensor, logs: dict[str, Tensor]) -> Tensor:
        if (heard := logs.pop(SCORE, None)) is None:
            return reward
        if not torch.allclose(heard := torch.where(heard.isfinite(), heard, reward), reward, atol=1e-6):
            notice_once(BENEATH)
        return heard

    def _add_logs(self, names: list[str]) -> None:
        if names:
            self.names, count = self.names + names, len(self.last)
            self.sums = torch.cat([self.sums, self.sums.new_zeros(2 * len(names), count)])
            self.tops = torch.cat([self.tops, self.tops.new_full((len(names), count), torch.nan)])

    def _episode(self, env: int, reason: str, last_success: float, row: list[float]) -> Episode:
        """`row` is a column of `sums`, and then of `tops`."""
        length, logs, success = int(row[LENGTH]), dict[str, float](), None
        for place, key in enumerate(self.names):
            total, count, top = *row[LOGS + 2 * place : LOGS + 2 * place + 2], row[place - len(self.names)]
            if count and key == SUCCESS:
                success = last_success
            elif count:
                name = key.removeprefix(LOG_PREFIX)
                logs |= {f"{name}_mean": total / count, f"{name}_max": top, f"{name}_sum": total}
        return Episode(
            env, row[RETURN], length, reason, row[CHANGES] / max(length - 1, 1), logs, None, success
        )

    def finish(self, env: int, reason: str) -> Episode:
        return self._episode(env, reason, 0.0, torch.cat([self.sums[:, env], self.tops[:, env]]).tolist())

    def state_dict(self) -> Any:
        return move(vars(self) | {"names": list(self.names)}, "cpu")

    def load_state_dict(self, state: Any, lost: list[int]) -> None:
        if not lost:  # A simulator comes back whole, or not at all.
            vars(self).update(move(copy.deepcopy(state), self.last.device))
