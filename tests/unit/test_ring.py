import io

import numpy as np
import torch

from lightning_rl.data.replay.ring import Ring

ENVS = np.arange(2)


def filled(steps):
    """Each cell holds 10 × time + environment."""
    ring = Ring({"x": ((3,), np.float32), "n": ((), np.int64)}, rows=4, num_envs=2)
    for time in range(steps):
        values = torch.from_numpy(10 * time + ENVS)
        ring.write(time, ENVS, {"x": values[:, None].expand(2, 3), "n": values})
    return ring


def test_it_keeps_the_latest_rows_and_reads_in_the_shape_of_the_index():
    found = filled(6).read(np.arange(2, 6)[:, None], ENVS)
    assert found["n"].tolist() == [[20, 21], [30, 31], [40, 41], [50, 51]]
    assert (found["x"].shape, found["x"].dtype) == ((4, 2, 3), torch.float32)


def test_a_checkpoint_holds_only_the_rows_asked_for_and_gives_them_back():
    big = Ring({"x": ((1000,), np.uint8)}, rows=10_000, num_envs=2)
    torch.save(big.first_rows(1), file := io.BytesIO())
    assert len(file.getvalue()) < 10_000
    (ring := filled(0)).load(filled(3).first_rows(3))
    assert ring.read(np.arange(4), 1, ["n"])["n"].tolist() == [1, 11, 21, 0]
