"""Gymnasium finds our environments by the package's name, in a fresh process."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

MAKE = """
import gymnasium, importlib.resources
assert gymnasium.make("lightning_rl:LightningRL/Point-v0").reset(seed=0) and "torch" not in sys.modules
assert importlib.resources.files("gymnasium").joinpath("core.py").is_file()
"""


@pytest.mark.parametrize(
    "before",
    [
        "",
        "import lightning_rl; assert not {'gymnasium', 'numpy'} & sys.modules.keys()",
        "import lightning_rl, importlib.util; importlib.util.find_spec('gymnasium')",
        "import lightning_rl.envs.builtin",
    ],
)
def test_make_finds_ours_whichever_was_imported_first(before):
    subprocess.run(
        [sys.executable, "-Werror::UserWarning", "-c", f"import sys\n{before}{MAKE}"], check=True, cwd=ROOT
    )
