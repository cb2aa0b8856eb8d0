"""Training the distance and locomotion networks on whatever an agent does."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.algorithms.random import RandomPlay
from lightning_rl.config.schema import Count, NonNegative, Positive, at_least, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.extension import Extension
from lightning_rl.core.run import run_of
from lightning_rl.data.online import collecting
from lightning_rl.errors import ConfigError, notices
from lightning_rl.features.navigation.networks import DistanceNetwork, LocomotionNetwork
from lightning_rl.features.navigation.trajectories import Spans, TrajectoryBuffer
from lightning_rl.functional.tensors import move
from lightning_rl.spaces import Spaces

#: Steps between bursts of updates, each of which must first find the stored episodes' bounds.
BURST_STEPS = 512
TEST_EXAMPLES = 5000
TESTS_PER_RUN = 20
#: Steps without a usable example after which the user is told.
PATIENCE = 20_000


class TrajectoryLearner(Extension):
    """Learns from steps of one episode that lie a known time apart. A tenth of the episodes are held out.

    Args:
        lr: Adam's learning rate.
        batch_size: The number of examples in each update.
        updates_per_step: The number of updates for each environment step. 0 freezes the network.
        buffer_size: The number of latest steps that are kept to learn from, or fewer if they would not fit in
            512 MiB.
        hidden: The widths of the hidden layers.
        features: The size of an observation's embedding.
    """

    fixed_options: ClassVar[frozenset[str]] = frozenset({"buffer_size", "hidden", "features"})
    network: DistanceNetwork | LocomotionNetwork
    network_class: ClassVar[type[DistanceNetwork | LocomotionNetwork]]

    def __init__(
        self,
        lr: Positive = 1e-3,
        batch_size: Annotated[int, at_least(2)] = 128,
        updates_per_step: NonNegative = 0.01,
        buffer_size: Count = 100_000,
        hidden: Sequence[Count] = (128,),
        features: Count = 32,
    ) -> None:
        super().__init__()
        check_options(TrajectoryLearner, self.name, locals())
        self.lr, self.batch_size, self.updates_per_step = lr, batch_size, updates_per_step
        self.buffer_size = buffer_size
        self.sizes: dict[str, Any] = {"hidden": list(hidden), "features": features}

    # What a subclass supplies.

    def usable(self, steps: Spans) -> Spans:
        """The steps from which an example can be made."""
        raise NotImplementedError

    def examples(self, steps: Spans, rng: np.random.Generator) -> tuple[Any, ...]:
        """The arguments of `assess`, with one example for each step."""
        raise NotImplementedError

    def assess(self, *examples: Any) -> tuple[Tensor, Tensor]:
        """Each example's loss and error."""
        raise NotImplementedError

    def starvation(self) -> str:
        """What to change if no step is usable."""
        raise NotImplementedError

    def make_network(self, spaces: Spaces) -> None:
        if not self.has_networks:
            self.network = self.network_class(spaces, **self.sizes)

    def build(self, algorithm: Algorithm) -> None:
        data = collecting(run_of(algorithm.trainer), f"The extension {self.name}")
        self.make_network(data.spaces)
        self.buffer = TrajectoryBuffer(data.spaces, self.buffer_size, data.num_envs, data.source.lifelong)
        self.updates, self._studied_at, self._credit, self._warned = 0, 0, 0.0, False

    def configure_optimizers(self) -> Sequence[Adam]:
        return [Adam(self.network.parameters(), self.lr)]

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        clock, before = algorithm.clock, self._studied_at
        self.buffer.extend(rollout)
        if self.updates_per_step:
            self.network.embedding.preprocess.observe(rollout.obs, clock.ranks)
        if clock.env_steps - before < BURST_STEPS:
            return
        self._studied_at = clock.env_steps
        count, self._credit = divmod(self._credit + (clock.env_steps - before) * self.updates_per_step, 1)
        if count:
            self._study(algorithm, int(count))
        if clock.env_steps * TESTS_PER_RUN // clock.budget > before * TESTS_PER_RUN // clock.budget:
            self._test(algorithm)

    def _study(self, algorithm: Algorithm, count: int) -> None:
        steps = self.usable(self.buffer.spans(held_out=False))
        if algorithm.clock.ranks.any(not len(steps.time)):
            if algorithm.clock.env_steps >= PATIENCE and not (self.updates or self._warned):
                notices.warning(f"The {self.name} network has nothing to learn from: {self.starvation()}")
                self._warned = True
            return
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        for _ in range(count):
            batch = self.examples(steps.draw(self.batch_size, rng), rng)
            loss, _ = self.assess(*move(batch, algorithm.device))
            algorithm.meter.add({f"loss/{self.name}": algorithm.minimize(loss.mean(), self.optimizers[0])})
        self.updates += count
        if isinstance(algorithm, RandomPlay):  # It makes no updates of its own.
            algorithm.clock.updates += count

    @torch.no_grad()
    def _test(self, algorithm: Algorithm) -> None:
        steps, rng = self.usable(self.buffer.spans(held_out=True)), np.random.default_rng(0)
        steps, errors = steps.where(rng.permutation(len(steps.time))[:TEST_EXAMPLES]), []
        for start in range(0, len(steps.time), 500):
            batch = self.examples(steps.where(np.arange(len(steps.time))[start : start + 500]), rng)
            errors += self.assess(*move(batch, algorithm.device))[1].tolist()
        if errors := [error for share in algorithm.clock.ranks.gather(errors) for error in share]:
            algorithm.report({f"explore/{self.name}_test_error": float(np.mean(errors))})

    def snapshot(self) -> dict[str, Any]:
        progress = (self.updates, self._studied_at, self._credit)
        return {"trails": self.buffer.state_dict(), "progress": progress, "sizes": self.sizes}

    def restore(self, saved: dict[str, Any]) -> None:
        self.buffer.load_state_dict(saved["trails"])
        self.updates, self._studied_at, self._credit = saved["progress"]


class DistanceLearner(TrajectoryLearner):
    """Teaches a `DistanceNetwork` to tell near pairs from far ones. Its test error is the share misjudged.

    Args:
        near: Two observations of an episode count as near if they are fewer than this many steps apart.
        far: Two observations of an episode count as far if they are at least this many steps apart.
    """

    name = "distance"
    network_class = DistanceNetwork
    network: DistanceNetwork

    def __init__(self, near: Annotated[int, at_least(2)] = 5, far: int = 25, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_options(DistanceLearner, self.name, locals())
        if far < near:
            raise ConfigError(f"--distance.far is {far}, which is below --distance.near, {near}.")
        self.near, self.far = near, far

    def usable(self, steps: Spans) -> Spans:
        return steps.where(np.maximum(steps.time - steps.start, steps.end - steps.time) >= self.far)

    def starvation(self) -> str:
        return f"no stored episode lasts over {self.far} steps. Lower its `far`, or raise its `buffer_size`."

    def examples(self, steps: Spans, rng: np.random.Generator) -> tuple[Any, ...]:
        """Every other pair is far. A partner is drawn evenly from those before and those after."""
        is_far = np.arange(len(steps.time)) % 2 == 1
        least, most = np.where(is_far, self.far, 1), np.where(is_far, self.buffer.rows, self.near - 1)
        before, after = (
            np.maximum(np.minimum(room, most) - least + 1, 0)
            for room in (steps.time - steps.start, steps.end - steps.time)
        )
        pick = rng.integers(-before, after)
        partner = steps.time + np.where(pick < 0, pick + 1 - least, pick + least)
        pair = (self.buffer.observations(time, steps.env) for time in (steps.time, partner))
        return *pair, torch.from_numpy(is_far).float()

    def assess(self, *examples: Any) -> tuple[Tensor, Tensor]:
        network, is_far = self.network, examples[2]
        a, b = map(network.embedding, examples[:2])
        logit = network.logit(a, b)
        loss = F.binary_cross_entropy_with_logits(logit, is_far, reduction="none")
        # A near partner must also be picked out of the batch. Else places that no episode joins may coincide.
        with torch.autocast(a.device.type, enabled=False):  # The two terms nearly cancel.
            closeness = 2 * a @ b.T - b.square().sum(-1)  # −‖a − b‖², but for a constant in each row.
        loss = loss - (1 - is_far) * closeness.log_softmax(-1).diagonal()
        return loss, (logit > 0) != is_far


class LocomotionLearner(TrajectoryLearner):
    """Teaches a `LocomotionNetwork` which action was taken on the way to an observation a few steps later.

    Its test error is the share of wrong choices, and the squared error of continuous actions.

    Args:
        horizon: The goal of a training example is an observation up to this many steps ahead.
    """

    name = "locomotion"
    network_class = LocomotionNetwork
    network: LocomotionNetwork

    def __init__(self, horizon: Count = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_options(LocomotionLearner, self.name, locals())
        self.horizon = horizon

    def usable(self, steps: Spans) -> Spans:
        return steps.where(steps.time < steps.end)

    def starvation(self) -> str:
        return "no stored episode lasts over one step."

    def examples(self, steps: Spans, rng: np.random.Generator) -> tuple[Any, ...]:
        previous = np.maximum(steps.time - 1, steps.start)
        goal = steps.time + 1 + rng.integers(np.minimum(steps.end - steps.time, self.horizon))
        seen = (self.buffer.observations(time, steps.env) for time in (previous, steps.time, goal))
        return *seen, self.buffer.actions(steps.time, steps.env)

    def assess(self, *examples: Any) -> tuple[Tensor, Tensor]:
        *seen, action = examples
        guess = self.network(*seen)
        miss = (guess.sample(deterministic=True) - action).detach()
        errors = [miss[:, : guess.continuous].square(), miss[:, guess.continuous :] != 0]
        return -guess.log_prob(action), torch.cat(errors, -1).mean(-1)
