import pytest

from tests.support.helpers import fit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awac", "iql"])
def test_offline_rl_beats_cloning_on_mixed_data(name):
    cloned, learned = (fit(f"--config offline/{x} --seed 101", x).read_summary() for x in ("bc", name))
    assert learned["metrics"]["eval/return"] > max(-300, cloned["metrics"]["eval/return"] + 50)
