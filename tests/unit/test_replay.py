import io

import numpy as np
import pytest
import torch

from lightning_rl.core.batches import ReplayNeeds
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.replay.priorities import Priorities, SumTree
from lightning_rl.data.replay.transitions import TRUNCATED, Replay
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from lightning_rl.policies.stochastic import StochasticPolicy
from tests.support.envs import Counter
from tests.support.helpers import batches
from tests.support.vectors import VECTORS

GAMMA = 0.5


def start(env=Counter, capacity=60, stack=1, **needs):
    torch.manual_seed(0)
    envs = open_batch(EnvSource(env), 3)
    collector = Collector(envs, StochasticPolicy(envs.spaces, [4], "tanh"))
    collector.begin(0)
    return collector, Replay(envs.spaces, ReplayNeeds(32, GAMMA, **needs), capacity, 3, stack)


def check(batch, stack, n_step):
    """Every part of a `Counter` transition follows from its first observation. Returns the steps spanned."""
    obs, next_obs = (
        part["observation"].reshape(-1, stack, 2).numpy() for part in (batch.obs, batch.next_obs)
    )
    spans = []
    for seen, reward, discount, after in zip(obs, batch.reward, batch.discount, next_obs, strict=True):
        number, t = seen[-1]
        length, terminates = Counter.decode(number)
        span = int(after[-1, 1] - t)
        assert 1 <= span <= min(n_step, length - t)
        for frames, newest in ((seen, t), (after, t + span)):
            assert frames.tolist() == [[number, max(newest - back, 0)] for back in reversed(range(stack))]
        assert reward == sum(GAMMA**k * (t + k + 1) for k in range(span))
        assert discount == (0 if terminates and t + span == length else GAMMA**span)
        spans.append((span, min(n_step, length - t)))
    return spans


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("stack", [1, 4])
def test_no_stored_transition_crosses_a_reset_or_the_end_of_the_ring(stack, n_step):
    collector, replay = start(stack=stack, n_step=n_step)
    for steps in [1, 1, 5, 13, 1, 20, 47, 2, 19]:  # Some are longer than the buffer.
        replay.extend(collector.collect(steps))
        spans = check(replay.gather(np.arange(len(replay))), stack, n_step)
        # Only the newest steps may lack part of their future.
        assert sum(span < possible for span, possible in spans) <= 3 * (n_step - 1)
    assert len(replay) == 60


@pytest.mark.parametrize("priority", [None, (0.6, 0.4)])
def test_steps_spent_on_resets_are_never_drawn(priority):
    collector, replay = start(VECTORS["next_step"], stack=2, n_step=2, priority=priority)
    rollout = collector.collect(50)
    assert not rollout.valid.all()
    replay.extend(rollout)
    for batch in batches(replay, 20, 0.0):
        assert len(check(batch, 2, 2)) == 32


def test_each_frame_is_held_once_in_its_own_type():
    envs = open_batch(EnvSource("tests.unit.test_replay:Screen"), 2)
    collector = Collector(envs, StochasticPolicy(envs.spaces, [4], "tanh", frame_stack=4))
    collector.begin(0)
    replay = Replay(envs.spaces, ReplayNeeds(8, GAMMA), 400, 2, stack=4)
    for _ in range(10):
        replay.extend(collector.collect(100, random_steps=100))
    held = [*replay.frames.ring.columns.values(), *replay.frames.finals.values()]
    assert sum(part.nbytes for part in held) < 1.1 * 400 * 12 * 12 * 3
    assert next(batches(replay, 1, 0.0)).obs["observation"].shape == (8, 4, 12, 12, 3)


class Screen(Counter):
    observation_space = Counter.observation_space.__class__(0, 255, (12, 12, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((12, 12, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((12, 12, 3), self.t, np.uint8), 0, self.t == 50, False, {}


def test_priorities_set_how_often_rows_are_drawn_and_weights_undo_it():
    collector, replay = start(capacity=6, priority=(0.5, 1.0))
    replay.extend(collector.collect(2))
    wanted = torch.tensor([1.0, 1.0, 4.0, 4.0, 16.0, 16.0])
    rows = next(replay.draw(1, 0.0)).rows
    assert set(rows.tolist()) == set(range(6))
    replay.write_back(rows, wanted[rows])
    counts = torch.zeros(6)
    for batch, _, rows in replay.draw(300, 0.0):
        counts += torch.from_numpy(rows).bincount(minlength=6)
        undone = batch.weight * wanted[rows].sqrt()
        torch.testing.assert_close(undone, undone[:1].expand(32))
    torch.testing.assert_close(counts / counts.sum(), wanted.sqrt() / 14, atol=0.015, rtol=0)


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_a_sum_tree_of_any_depth_draws_in_proportion_and_never_a_row_without_weight(size):
    tree, rows = SumTree(size), np.unique([0, size // 3, size // 2, size - 1])
    tree.set(np.arange(size), np.full(size, 1e30))  # These must leave no trace in the sums.
    tree.set(np.arange(size), np.zeros(size))
    tree.set(rows, weights := np.arange(1.0, len(rows) + 1))
    drawn, counts = np.unique(tree.draw(20_000, torch.Generator().manual_seed(0)), return_counts=True)
    assert drawn.tolist() == rows.tolist()
    assert counts / 20_000 == pytest.approx(weights / weights.sum(), abs=0.01)


def test_a_new_row_gets_the_largest_error_so_far_of_either_sign_and_a_nan_counts_as_1():
    priorities = Priorities(4, 0.5, 1.0, torch.Generator())
    priorities.add(np.arange(3))
    priorities.update(np.arange(2), torch.tensor([-9.0, torch.nan]))
    priorities.update(np.arange(1), torch.tensor([4.0]))
    priorities.add(np.array([3]))
    powers, largest = priorities.read(4)
    assert powers.tolist() == pytest.approx([2, 1, 1, 3], rel=1e-5) and largest == 9


@pytest.mark.parametrize(("progress", "beta"), [(0.0, 0.4), (0.5, 0.7), (1.0, 1.0)])
def test_the_importance_correction_becomes_whole_over_the_budget(progress, beta):
    collector, replay = start(capacity=3, priority=(0.5, 0.4))
    replay.extend(collector.collect(1))
    replay.write_back(np.arange(3), torch.tensor([1.0, 4.0, 9.0]))  # So the chances are as 1 : 2 : 3.
    batch, _, rows = next(replay.draw(1, progress))
    assert set(rows.tolist()) == {0, 1, 2}
    assert batch.weight.tolist() == pytest.approx((rows + 1.0) ** -beta, rel=1e-4)


@pytest.mark.parametrize("steps", [0, 7, 33])
@pytest.mark.parametrize("priority", [None, (0.6, 0.4)])
def test_a_restored_buffer_goes_on_exactly(steps, priority):
    (collector, replay), (_, restored) = (start(stack=2, n_step=2, priority=priority) for _ in range(2))

    def go_on(buffer, rollout):
        buffer.extend(rollout)
        for batch, _, rows in buffer.draw(3, 0.5):
            yield batch
            if priority:
                buffer.write_back(rows, batch.reward)

    if steps:
        list(go_on(replay, collector.collect(steps)))
    torch.save(replay.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    rollout = collector.collect(9)
    torch.testing.assert_close(list(go_on(restored, rollout)), list(go_on(replay, rollout)), rtol=0, atol=0)


def test_only_filled_rows_are_saved():
    collector, replay = start(capacity=1_000_000, priority=(0.6, 0.4))
    replay.extend(collector.collect(10))
    torch.save(replay.state_dict(), file := io.BytesIO())
    assert file.tell() < 20_000


def test_cut_episodes_are_marked_truncated_and_keep_their_last_observation():
    collector, replay = start(lambda: Counter(longest=40), stack=2, n_step=3)
    rollout = collector.collect(4)
    replay.extend(rollout)
    running = ~rollout.done[-1]
    replay.cut(np.arange(3))
    collector.begin(1)
    replay.extend(collector.collect(4))
    assert running.any() and replay.table[9:12, TRUNCATED][running].all()
    check(replay.gather(np.arange(len(replay))), 2, 3)


def test_a_buffer_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(ConfigError, match=r"needs at least 33,527\.6 GiB.*--data.buffer_size"):
        start(capacity=10**12)
