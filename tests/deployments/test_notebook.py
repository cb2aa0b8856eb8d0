"""Training in a real Jupyter kernel."""

import subprocess
import sys

import pytest
from jupyter_client.manager import KernelManager

from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import ROOT, same_weights

DEFINE = f"""
import sys
sys.path.append({str(ROOT)!r})
import gymnasium as gym, lightning, lightning_rl as rl
import lightning_rl.callbacks.progress
lightning_rl.callbacks.progress.LINE_SECONDS = 0

class Cue(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {{}}

    def step(self, action):
        return self.cue, float(action == self.cue), True, False, {{}}

def parts(folder):
    callbacks = [*rl.default_callbacks(mlflow=False), rl.Progress()]
    trainer = lightning.Trainer(default_root_dir=folder, callbacks=callbacks, logger=False, accelerator="cpu")
    return trainer, rl.PPO(), rl.EnvDataModule(Cue, steps=8192, seed=0)

trainer, model, data = parts("run")
"""


@pytest.fixture
def cell(tmp_path):
    """Runs code, and gives what it printed and the error that it showed."""
    kernel = KernelManager(transport="ipc")
    kernel.start_kernel(cwd=tmp_path)
    (client := kernel.client()).start_channels()

    def run(code, interrupt_at=None):
        printed, error = [], []

        def read(message):
            content = message["content"]
            error.extend(content.get("traceback", ()))
            printed.append(content.get("text", ""))
            if interrupt_at and interrupt_at in printed[-1]:
                kernel.interrupt_kernel()

        client.execute_interactive(code, output_hook=read, timeout=300, stop_on_error=False)
        return "".join(printed), "\n".join(error)

    try:
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.heavy
def test_an_environment_from_a_cell_is_trained_on_through_an_interrupt(cell):
    assert cell(DEFINE)[1] == ""
    _, error = cell("trainer.fit(model, data)", interrupt_at="1,024/8,192 steps")
    assert "The run is saved" in error
    assert RunFolder("run").read_summary()["status"] == "interrupted"
    assert "ckpt_path='last'" in cell("trainer.fit(model, data)")[1]

    printed, error = cell("trainer.fit(model, data, ckpt_path='last')")
    assert "8,192/8,192 steps" in printed and error == ""
    assert cell("trainer, *rest = parts('whole'); trainer.fit(*rest)")[1] == ""
    assert same_weights(RunFolder("run"), RunFolder("whole"))

    load = "import lightning_rl as rl; print(*(rl.load_policy('run').predict(cue)[0] for cue in (0, 1)))"
    assert subprocess.check_output([sys.executable, "-c", load], text=True) == "0 1\n"
