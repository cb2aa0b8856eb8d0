"""Building an algorithm's networks within the run's memory, and leaving room for its updates."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_rl.config.files import flatten
from lightning_rl.core.memory import CountingWeights, Part
from lightning_rl.core.run import Run

#: Options that count steps or rows, and so say nothing of a network's size.
NOT_WIDTHS = ("batch_size", "buffer_size", "every", "steps", "warmup")
#: An n-step sum indexes each of its steps several times, in 64 bits.
BYTES_PER_INDEX = 40


@contextmanager
def within_memory(run: Run) -> Iterator[None]:
    algorithm, device = run.algorithm, run.algorithm.trainer.strategy.root_device
    options = flatten({"model": dict(algorithm.hparams), **run.options})
    widths = {f"--{name}": value for name, value in options.items() if not name.endswith(NOT_WIDTHS)}
    with CountingWeights(run.memory, widths, device) as counted:
        yield
    spaces = run.data.spaces
    # Inputs as stored and as floats, for a step and its successor; and every layer's output.
    row = 2 * 5 * spaces.frame_bytes * algorithm.frame_stack + 4 * counted.width
    if (replay := algorithm.needs.replay) is not None:
        rows = replay.batch_size * (replay.length or 1) * (replay.groups.count if replay.groups else 1)
        sums = BYTES_PER_INDEX * replay.n_step
        option = "--model.n_step" if sums > row else "--model.batch_size"
        option += " or --model.length" * bool(replay.length)
        run.memory.add("update", Part(rows * (row + sums), f"a batch of {rows:,} steps", option, device))
    else:
        rows = run.data.round_steps // run.clock.ranks.size
        size = rows * (2 * spaces.frame_bytes * algorithm.frame_stack + 4 * counted.width)
        lower = f"--data.rollout_steps, --data.num_envs or {counted.culprit}"
        run.memory.add("update", Part(size, f"learning from {rows:,} steps at once", lower, device))
