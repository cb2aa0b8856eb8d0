"""What TorchRL has no public way to do."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, ReplayBuffer, TensorStorage
from torchrl.envs import GymWrapper, Transform


def empty_storage(table: Tensor) -> TensorStorage:
    """One that is made from a tensor would count it as full."""
    storage = TensorStorage(table, device=table.device)
    storage._len = 0
    return storage


def set_cursor(buffer: ReplayBuffer, row: int) -> None:
    buffer.writer._cursor = row


def read_priorities(sampler: PrioritizedSampler, count: int) -> Tensor:
    """As the trees hold them: raising them to α again would not give the same bits."""
    return torch.as_tensor(sampler._sum_tree[torch.arange(count)])


def write_priorities(sampler: PrioritizedSampler, priorities: Tensor, largest: float) -> None:
    index = torch.arange(len(priorities))
    sampler._sum_tree[index] = sampler._min_tree[index] = priorities
    sampler._max_priority = (torch.tensor(largest), None)


class StepTransform(Transform):
    """A subclass supplies `after_step` and `after_reset`, which get what the environment returned."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.after_step(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self.after_reset(tensordict_reset)


def wrapped_env(wrapper: GymWrapper) -> object:
    return wrapper._env
