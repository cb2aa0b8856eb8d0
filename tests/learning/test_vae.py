import numpy as np
import pytest

from lightning_rl.errors import ConfigError
from tests.support.helpers import fit


def test_the_set_term_gives_what_an_episode_shares_a_latent_of_its_own():
    rng = np.random.default_rng(0)
    # Of equal variance, so that nothing tells a plain VAE where to put its axes.
    x = 6 * np.stack([rng.normal(size=200).repeat(10), rng.normal(size=2000)], 1) @ [[1, 1], [1, -1]]
    ends = np.arange(2000) % 10 == 9
    for name, terminals in {"sets": ends, "singles": np.ones_like(ends)}.items():
        np.savez(name, observations=x, actions=x * 0, rewards=ends * 0.0, terminals=terminals)
    line = (
        "--model VAE --data.dataset sets.npz --steps 500 --model.latents 2 --model.hidden [] --model.lr 0.1 "
        "--model.lr_schedule linear --model.set_size 8 --eval.every 500"
    )
    plain, sets = (
        fit(f"{line} --model.set_weight {weight}", f"run{weight}").read_summary()["metrics"]
        for weight in (0, 2)
    )
    assert sets["holdout/set_tightness"] > plain["holdout/set_tightness"] + 0.5
    assert max(sets["holdout/squared_error"], plain["holdout/squared_error"]) < 1.5  # Of 144.
    with pytest.raises(ConfigError, match=r"each episode of .*singles\.npz has one"):
        fit(f"{line} --data.dataset singles.npz")


@pytest.mark.slow
def test_sets_are_tighter_than_the_plain_vaes_at_a_like_error():
    sets, plain = (
        fit(f"--config vae/{name} --seed 101", name).read_summary()["metrics"] for name in ("sets", "plain")
    )
    assert sets["holdout/set_tightness"] > 1.5 * plain["holdout/set_tightness"]
    assert sets["holdout/squared_error"] < 1.2 * plain["holdout/squared_error"]
