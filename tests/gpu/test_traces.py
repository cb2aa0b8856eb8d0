"""What is compiled for a GPU, traced on fake CUDA tensors or on the meta device, which takes the same path.

Autograd needs a driver for CUDA tensors, even fake ones.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl import PPO, DreamerV3
from lightning_rl.backend import graph_passes
from lightning_rl.backend.compilation import Compiled
from lightning_rl.backend.graph_passes import UnfusedCells
from lightning_rl.functional.tensors import move
from tests.support.helpers import train


def graphs_off_the_cpu(model, **data):
    """The operations of each graph that the model's first update compiles on the meta device."""
    graphs = []

    def note(graph, *_, **__):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return torch.no_grad()(graph)

    def learn(step, *args):
        model.to("meta").configure_optimizers()
        with mock.patch("torch.is_autocast_enabled", return_value=False):  # It knows no meta device.
            Compiled(step, "the update")(*move(args, "meta"))
        model.to_empty(device="cpu")
        raise Traced

    model.learn = learn
    with mock.patch("torch._inductor.standalone_compile", note), contextlib.suppress(Traced):
        train(model, "Pendulum-v1", 200, num_envs=2, **data)
    return graphs


class Traced(Exception):
    pass


@pytest.mark.heavy
def test_dreamers_graphs_do_not_grow_with_its_loops(caplog):
    def size(length, horizon):
        sizes = {"deter": 8, "hidden": 8, "latents": 2, "classes": 2, "layers": 1, "bins": 5}
        model = DreamerV3(batch_size=2, length=length, horizon=horizon, **sizes)
        graphs = graphs_off_the_cpu(model, buffer_size=200)
        # The update; and the bodies of filtering, of imagining and of filtering's gradient.
        assert len(graphs) == 4 and graphs[-1].count("lightning_rl.call_out.default") == 3
        return sum(map(len, graphs))

    # The λ-returns are still unrolled, at a few operations a step.
    assert size(12, 8) - size(2, 2) < 16 * 10
    assert "Could not compile" not in caplog.text


@pytest.mark.heavy
def test_recurrent_ppo_never_calls_the_fused_cell_off_the_cpu(caplog):
    model = PPO(hidden=[8], recurrent=True, memory_size=4, sequence_length=2)
    with mock.patch("lightning_rl.backend.graph_passes._gru_cell", wraps=graph_passes._gru_cell) as cell:
        (graph,) = graphs_off_the_cpu(model, rollout_steps=4)
    assert cell.call_count >= 2 and not any("gru" in name for name in graph)
    assert "Could not compile" not in caplog.text


def test_a_gru_cell_traces_on_fake_cuda_tensors_without_its_fused_kernel():
    with FakeTensorMode(allow_fallback_kernels=False) as mode:
        cell = torch.nn.GRUCell(3, 4, device="cuda").requires_grad_(False)
        inputs = torch.zeros(2, 3, device="cuda"), torch.zeros(2, 4, device="cuda")
    with mode, pytest.raises(RuntimeError, match="_thnn_fused_gru_cell"):
        cell(*inputs)

    def unfused(*inputs):
        with UnfusedCells():
            return cell(*inputs)

    graph = make_fx(unfused, tracing_mode="fake")(*inputs).graph
    assert "sigmoid" in str(graph) and "gru" not in str(graph)


@pytest.mark.parametrize("bias", [True, False])
def test_the_cell_written_out_has_torchs_values_and_gradients(bias):
    torch.manual_seed(0)
    cell, inputs = torch.nn.GRUCell(3, 4, bias), [torch.randn(5, n, requires_grad=True) for n in (3, 4)]

    def results():
        return (memory := cell(*inputs)), torch.autograd.grad(
            memory.sin().sum(), [*inputs, *cell.parameters()]
        )

    with UnfusedCells():
        ours = results()
    assert ours[0].grad_fn.next_functions[0][0].name() == "TanhBackward0"
    torch.testing.assert_close(ours, results())
