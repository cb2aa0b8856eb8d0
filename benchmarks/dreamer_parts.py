"""DreamerV3's own parts against TorchRL's, at the CPU size on one thread."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl import modules
from torchrl.data import SliceSampler, TensorStorage
from torchrl.modules.models.model_based import two_hot_cross_entropy, two_hot_decode

from benchmarks import report
from lightning_rl.algorithms.dreamer.rssm import RSSM
from lightning_rl.algorithms.dreamer.world_model import SIZES
from lightning_rl.backend.compilation import Compiled
from lightning_rl.core.batches import ReplayNeeds
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.functional.two_hot import cross_entropy, make_bins, two_hot, two_hot_mean
from lightning_rl.spaces import Layout, Spaces

SIZE, BATCH, HORIZON, REPEATS = SIZES["cpu"], 16, 15, 15
Pair = tuple[Callable[[], Any], Callable[[], Any]]


def value_head() -> Pair:
    """The mean and the loss's gradient, on every imagined state."""
    bins, count = make_bins(SIZE.bins), BATCH * SIZE.length * HORIZON
    arguments = torch.randn(count, SIZE.bins), torch.randn(count)

    def compiled(mean: Callable[..., Tensor], loss: Callable[..., Tensor]) -> Callable[[], Any]:
        def head(logits: Tensor, target: Tensor) -> list[Tensor]:
            leaf = logits.detach().requires_grad_()
            return [mean(logits, bins), *torch.autograd.grad(loss(leaf, target, bins).sum(), leaf)]

        function = Compiled(head, "the head")
        return lambda: function(*arguments)

    return (
        compiled(two_hot_mean, lambda logits, target, bins: cross_entropy(logits, two_hot(target, bins))),
        compiled(two_hot_decode, two_hot_cross_entropy),
    )


def filtering() -> Pair:
    """A batch of sequences through the RSSM, and the gradient."""
    deter, hidden, latents, classes = SIZE.deter, SIZE.hidden, SIZE.latents, SIZE.classes
    rssm = RSSM(hidden, 2, deter, hidden, latents, classes)
    prior = modules.RSSMPriorV3(
        None, hidden, deter, latents, classes, 2, recurrent_model="block_gru", unimix=0.01
    )
    posterior = modules.RSSMPosteriorV3(
        hidden, latents, classes, deter, hidden, use_rms_norm=True, unimix=0.01
    )
    prior_head = modules.DreamerV3MLP(deter, latents * classes, 2, hidden)
    features, actions = torch.randn(SIZE.length, BATCH, hidden), torch.randn(SIZE.length, BATCH, 2)
    start, first = torch.zeros(BATCH, rssm.size), torch.zeros(SIZE.length, BATCH, dtype=torch.bool)

    def ours() -> None:
        latent, probs = rssm.observe(start, features, actions, first)
        (probs.sum() + prior_head(latent[..., :deter]).sum()).backward()

    def theirs() -> None:
        (belief, state), total = start.split(rssm.parts, -1), torch.zeros(())
        for seen, action in zip(features, actions, strict=True):
            predicted, _, belief = prior(state, belief, action)
            logits, state = posterior(belief, seen)
            total = total + predicted.sum() + logits.sum()
        total.backward()

    return ours, theirs


def slicing(rows: int = 250_000, envs: int = 4) -> Pair:
    """Choosing a batch's slices in a full buffer."""
    box = Layout(gym.spaces.Box(-1, 1, (1,)))
    replay = SequenceReplay(
        Spaces(box, box), ReplayNeeds(BATCH, 1, length=SIZE.length, latent_size=1), rows * envs, envs
    )
    replay.time[:] = rows
    storage = TensorStorage(TensorDict({"stream": torch.arange(envs).repeat(rows, 1)}, [rows, envs]), ndim=2)
    sampler = SliceSampler(slice_len=SIZE.length + 1, traj_key="stream", truncated_key=None, init_key=None)
    return lambda: replay._uniform(BATCH, replay.generator), lambda: sampler.sample(
        storage, BATCH * (SIZE.length + 1)
    )


def milliseconds(pair: Pair) -> list[float]:
    """The medians of interleaved calls, in CPU time."""
    times: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for function, taken in zip(pair, times, strict=True):
            start = time.process_time()
            function()
            taken.append(1000 * (time.process_time() - start))
    return list(map(statistics.median, times))


def main() -> None:
    torch.set_num_threads(1)
    parts = {"Two-hot, compiled": value_head, "RSSM, eager": filtering, "Slices of a million steps": slicing}
    runs = {name: milliseconds(make()) for name, make in parts.items()}
    rows = [
        {"Part": name, "Ours, ms": f"{a:.1f}", "TorchRL's, ms": f"{b:.1f}"} for name, (a, b) in runs.items()
    ]
    report.publish("dreamer_parts", rows, runs, [])


if __name__ == "__main__":
    main()
