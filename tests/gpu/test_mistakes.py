"""The checks themselves. On a real GPU, these tests show whether the pretended one has CUDA's rules."""

import copy

import numpy as np
import pytest
import torch

from lightning_rl import PPO
from lightning_rl.backend.compilation import Compiled
from tests.support.helpers import train
from tests.support.read_backs import ReadBacks, as_if_captured

pytestmark = pytest.mark.usefixtures("real_gpu")
REFUSED = {
    "arithmetic": lambda there, here: there + here,
    "in place": lambda there, here: here.sum().add_(there.sum()),
    "joining": lambda there, here: torch.cat([there, here]),
    "stacking scalars": lambda there, here: torch.stack([there.sum(), here.sum()]),
    "a layer left behind": lambda there, here: torch.nn.Linear(3, 1)(there),
    "a factory with no device": lambda there, here: there * torch.arange(3),
    "a view": lambda there, here: there[None].detach().T * here,
    "a copy": lambda there, here: copy.deepcopy(there) * here,
    "a gradient": lambda there, here: torch.autograd.grad(there.requires_grad_().sum(), there)[0] * here,
    "indices on the device": lambda there, here: here[there.long()],
    "index_select": lambda there, here: there.index_select(0, here.long()),
    "indexed assignment": lambda there, here: there.__setitem__(there.long(), here),
    "numpy": lambda there, here: there.numpy(),
    "asarray": lambda there, here: np.asarray(there),
    "the host's generator": lambda there, here: torch.rand(3, device="cuda", generator=torch.Generator()),
}
#: Each with the device of its result, and how often it reads back.
ALLOWED = {
    "a host scalar": (lambda there, here: there * here.sum(), "cuda", 0),
    "host indices": (lambda there, here: there[here.long()], "cuda", 0),
    "an upload": (lambda there, here: here.to(there), "cuda", 0),
    "a copy to the device": (lambda there, here: there.copy_(here), "cuda", 0),
    "a moved layer": (lambda there, here: torch.nn.Linear(3, 1).to("cuda")(there), "cuda", 0),
    "new_tensor": (lambda there, here: there.new_tensor([1.0]), "cuda", 0),
    "the source of an upload": (lambda there, here: (here.cuda(), here)[1], "cpu", 0),
    "cpu": (lambda there, here: there.cpu(), "cpu", 1),
    "to": (lambda there, here: there.to("cpu", torch.float64), "cpu", 1),
    "a copy to the host": (lambda there, here: here.copy_(there), "cpu", 1),
    "forced numpy": (lambda there, here: torch.from_numpy(there.numpy(force=True)), "cpu", 1),
    "item": (lambda there, here: here * there[0].item(), "cpu", 1),
    "tolist": (lambda there, here: torch.tensor(there.tolist()), "cpu", 1),
    "a branch": (lambda there, here: there if there.any() else here, "cuda", 1),
    "a loop": (lambda there, here: torch.tensor([float(x) for x in there]), "cpu", 3),
    "a mask": (lambda there, here: there[there > 0], "cuda", 1),
    "nonzero": (lambda there, here: there.nonzero(), "cuda", 1),
}


def pair():
    return torch.ones(3, device="cuda"), torch.ones(3)


@pytest.mark.parametrize("name", REFUSED)
def test_a_mistake_is_refused(name):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda|cpu|CPU"):
        REFUSED[name](*pair())


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_passes_and_its_read_backs_are_counted(name):
    function, device, count = ALLOWED[name]
    with ReadBacks() as read:
        result = function(*pair())
    assert (result.device.type, len(read.seen)) == (device, count)


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(0)
    hosts, first = torch.get_rng_state(), torch.rand(3, device="cuda")
    assert torch.equal(hosts, torch.get_rng_state())
    assert not torch.equal(first, torch.rand(3, device="cuda"))
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(3, device="cuda"))


@pytest.mark.parametrize(
    "step",
    [lambda x: x * x.sum().item(), lambda x: x + torch.ones(3).to(x), lambda x: x[x > 0]],
    ids=["a read-back", "an upload", "a shape that depends on values"],
)
def test_what_a_cuda_graph_cannot_hold_is_refused(step):
    with as_if_captured(), pytest.raises(AssertionError, match=r"on the host|cannot read back"):
        Compiled(step, "the test")(torch.ones(3, device="cuda"))


def test_a_mistake_in_an_algorithm_ends_its_run():
    class Careless(PPO):
        def update(self, rollout):
            rollout.reward += torch.zeros(rollout.reward.shape)
            super().update(rollout)

    options = {"num_envs": 2, "rollout_steps": 4}
    train(Careless(hidden=[8]), "CartPole-v1", 8, **options)
    with pytest.raises(RuntimeError, match="cuda:0"):
        train(Careless(hidden=[8]), "CartPole-v1", 8, trainer={"accelerator": "gpu", "devices": 1}, **options)
