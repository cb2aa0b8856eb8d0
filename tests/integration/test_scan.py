"""A loop over time, compiled."""

import pytest
import torch
from torch.testing import assert_close

from lightning_rl.backend.compilation import Compiled
from lightning_rl.backend.scan import scan


@pytest.mark.heavy
def test_a_compiled_loop_gives_the_plain_loops_values_and_gradients(caplog):
    weight = torch.randn(3, requires_grad=True)

    def step(carry, x):
        return (carry * weight + x).sin(), carry * x

    def gradients(carry, inputs):
        carry, inputs = carry.detach().requires_grad_(), inputs.detach().requires_grad_()
        carries, products = scan(step, carry, [inputs], [weight])
        loss = carries.square().sum() + products.sum()
        return [loss.detach(), *torch.autograd.grad(loss, [carry, inputs, weight])]

    compiled = Compiled(gradients, "the test")
    for _ in range(2):
        arguments = torch.randn(3), torch.randn(5, 3)
        assert_close(list(compiled(*arguments)), gradients(*arguments))
        weight.data += 1
    assert "Could not compile" not in caplog.text
