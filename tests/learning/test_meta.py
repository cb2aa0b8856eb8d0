import pytest

from tests.support.helpers import fit


@pytest.mark.slow
def test_the_point_finds_unseen_goals_only_with_their_own_context():
    metrics = fit("--config meta/point --seed 101").read_summary()["metrics"]
    assert metrics["meta/shuffled_return/64"] < metrics["meta/return/0"] < metrics["meta/return/64"] - 10
