"""Training the distance and locomotion networks beside an agent."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.warm_start import earlier_run, read_like_earlier_run
from lightning_rl.errors import ConfigError
from lightning_rl.features.navigation.learners import DistanceLearner, LocomotionLearner, TrajectoryLearner
from lightning_rl.runs.loading import weights_under
from lightning_rl.spaces import Spaces


class _Learning(Callback):
    fixed_options = TrajectoryLearner.fixed_options | {"enabled", "init_from"}

    learner: TrajectoryLearner
    init_from: str | None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if type(pl_module).__name__.lower() == (name := self.learner.name):
            raise ConfigError(
                f"{name.title()} is itself the {name} network: use --model and --init_from, not --{name}."
            )
        pl_module.extensions[name] = self.learner
        if self.init_from is not None:
            read_like_earlier_run(trainer, pl_module, self.init_from)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.init_from is None or trainer.ckpt_path is not None:
            return
        name, network = self.learner.name, self.learner.network
        saved = earlier_run(trainer, self.init_from)
        theirs = weights_under(saved["state_dict"], f"extensions.{name}.network.")
        if not theirs:
            raise ConfigError(f"{self.init_from} has no {name} network.")
        was, now = Spaces.from_description(saved["policy"]["spaces"]), pl_module.policy.spaces
        sees_alike = [leaf.signature for leaf in was.inputs] == [leaf.signature for leaf in now.inputs]
        acts_alike = [leaf.path for leaf in was.action.leaves] == [leaf.path for leaf in now.action.leaves]
        if not sees_alike or (name == "locomotion" and not acts_alike):
            raise ConfigError(f"{self.init_from} was trained on {was.summary()}, not {now.summary()}.")
        if {k: v.shape for k, v in theirs.items()} != {k: v.shape for k, v in network.state_dict().items()}:
            raise ConfigError(
                f"The {name} network of {self.init_from} has other sizes. Set --{name}.hidden and "
                f"--{name}.features as in that run's config.yaml."
            )
        network.load_state_dict(theirs)


class DistanceLearning(_Learning):
    """Trains a distance network beside the agent. A bonus that needs one adds it anyway, with the defaults.

    Args:
        init_from: A run folder, checkpoint or MLflow run id to take the network from.
    """

    def __init__(self, init_from: str | None = None, **kwargs: Any) -> None:
        self.init_from, self.learner = init_from, DistanceLearner(**kwargs)


class LocomotionLearning(_Learning):
    """Trains a locomotion network beside the agent.

    Args:
        init_from: A run folder, checkpoint or MLflow run id to take the network from.
    """

    def __init__(self, init_from: str | None = None, **kwargs: Any) -> None:
        self.init_from, self.learner = init_from, LocomotionLearner(**kwargs)
