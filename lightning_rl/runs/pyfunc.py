"""A run's policy as an MLflow model. Stored models name this module, so it cannot move."""

import functools
import platform
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.version import __version__

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

WEIGHTS = "policy.ckpt"


def log_policy(client: "MlflowClient", run: "Run", checkpoint: Path, about: Mapping[str, Any]) -> None:
    """`about` has the weights' `step`, and whatever else describes them."""
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model

    run_id, params = run.info.run_id, {name: str(value) for name, value in about.items()}
    model_id = client.create_logged_model(run.info.experiment_id, "policy", run_id, params=params).model_id
    flavor = {"loader_module": __name__, "data": WEIGHTS, "python_version": platform.python_version()}
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(run_id=run_id, model_id=model_id).add_flavor("python_function", **flavor)
        model.save(Path(scratch, "MLmodel"))
        Path(scratch, "requirements.txt").write_text(f"lightning_rl>={__version__}\n", encoding="utf-8")
        shutil.copy(checkpoint, Path(scratch, WEIGHTS))
        client.log_model_artifacts(model_id, scratch)
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, about["step"])])


class LoggedPolicy:
    def __init__(self, path: str) -> None:
        from lightning_rl.runs.loading import build_policy, learned_policies, load_checkpoint

        # An MLflow model names the code to run anyway.
        build = functools.partial(build_policy, saved := load_checkpoint(path), trust_code=True)
        self.policy: Any = {}
        if len(several := learned_policies(saved)) < 2:
            self.policy = build()
            return
        for name, entry in several.items():
            self.policy |= dict.fromkeys([name, *entry["agents"]], build(agent=name))

    def predict(self, observation: Any) -> Any:
        """The likeliest action for one observation or a batch, as at the start of an episode.

        With several policies, both are dicts by agent.
        """
        if isinstance(self.policy, dict):
            return {agent: self.policy[str(agent)].predict(seen)[0] for agent, seen in observation.items()}
        return self.policy.predict(observation)[0]

    def get_raw_model(self) -> Any:
        return self.policy


#: The name by which MLflow loads it.
_load_pyfunc = LoggedPolicy
