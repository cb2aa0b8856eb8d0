import pytest

from lightning_rl.runs.journal import read_curve
from tests.support.helpers import fit


@pytest.mark.slow
def test_a_trained_encoder_ends_closer_to_the_goal_than_a_random_one():
    trained, random = (
        read_curve(fit(f"--config vae/{name} --seed 101", name).metrics, "eval/log/final_distance_mean")[-1][
            1
        ]
        for name in ("reach", "reach-random")
    )
    assert trained < 0.15 and trained < random / 2
