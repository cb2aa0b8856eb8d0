"""The same episodes in the forms that people keep them in."""

import h5py
import numpy as np
import pandas as pd

from lightning_rl.data.datasets.opening import open_table


def episodes(lengths=(3, 5, 1, 4, 2, 6, 3, 4), width=3):
    """Each under D4RL's keys. Every second one terminates."""
    rng, made = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        seen, last = rng.normal(size=(length + 1, width)).astype(np.float32), np.arange(length) == length - 1
        made.append(
            {
                "observations": seen[:-1],
                "next_observations": seen[1:],
                "actions": rng.uniform(-1, 1, (length, 1)).astype(np.float32),
                "rewards": rng.normal(size=length).astype(np.float32),
                "terminals": last & (number % 2 == 0),
                "timeouts": last & (number % 2 == 1),
            }
        )
    return made


def joined(parts, without=()):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0] if key not in without}


def saved(arrays, path="steps.npz"):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def frame(parts, successors=True):
    """As a logger would write them, with a column for each number."""
    arrays, lengths = joined(parts), [len(part["rewards"]) for part in parts]
    cells = {
        "episode": np.arange(len(parts)).repeat(lengths),
        "step": np.concatenate([*map(np.arange, lengths)]),
    }
    for stem, key in {"obs": "observations", "next_obs": "next_observations"}.items():
        if successors or stem == "obs":
            cells |= {f"{stem}_{at}": values for at, values in enumerate(arrays[key].T)}
    cells |= {"action": arrays["actions"][:, 0], "reward": arrays["rewards"]}
    return pd.DataFrame(cells | {"terminated": arrays["terminals"], "truncated": arrays["timeouts"]})


def written(table, path="log.csv", **options):
    (table.to_parquet if path.endswith(".parquet") else table.to_csv)(path, index=False, **options)
    return path


def assert_same(table, arrays):
    """As the clean file of these arrays. What follows a termination is never used, so it may differ."""
    clean = open_table(saved(arrays, "clean.npz"))
    assert table.spaces.same_as(clean.spaces) and table.metrics == clean.metrics and not table.lacks
    for name in ("action", "reward", "terminated", "ends", "task"):
        assert np.array_equal(getattr(table, name), getattr(clean, name)), name
    truncated = ~clean.terminated[clean.ends - 1]
    for name in clean.obs:
        assert np.array_equal(table.obs[name], clean.obs[name])
        assert np.array_equal(table.finals[name][truncated], clean.finals[name][truncated])
