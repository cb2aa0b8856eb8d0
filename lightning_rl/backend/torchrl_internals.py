"""What TorchRL has no public way to do."""

from tensordict import TensorDictBase
from torchrl.envs import GymWrapper, Transform


class StepTransform(Transform):
    """A subclass supplies `after_step` and `after_reset`, which get what the environment returned."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.after_step(next_tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self.after_reset(tensordict_reset)


def wrapped_env(wrapper: GymWrapper) -> object:
    return wrapper._env
