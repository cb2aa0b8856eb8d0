"""Training the distance and locomotion networks beside an agent."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.callbacks.warm_start import EarlierRun
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.errors import ConfigError
from lightning_rl.features.navigation.learners import DistanceLearner, LocomotionLearner, TrajectoryLearner
from lightning_rl.runs.loading import weights_under


class _Learning(RunCallback):
    fixed_options = TrajectoryLearner.fixed_options | {"enabled", "init_from"}

    learner: TrajectoryLearner
    init_from: str | None

    def join(self, run: Run) -> None:
        if type(run.algorithm).__name__.lower() == (name := self.learner.name):
            raise ConfigError(
                f"{name.title()} is itself the {name} network: use --model and --init_from, not --{name}."
            )
        run.algorithm.extensions[name] = self.learner
        run.add_ons.add(name)
        self._earlier = None if self.init_from is None else EarlierRun(run, self.init_from)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._earlier is None or (taken := self._earlier.take(trainer)) is None:
            return
        (saved, was), now = taken, run_of(trainer).data.spaces
        name, network = self.learner.name, self.learner.network
        theirs = weights_under(saved["state_dict"], f"extensions.{name}.network.")
        if not theirs:
            raise ConfigError(f"{self.init_from} has no {name} network.")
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
    """Trains a network beside the agent that tells whether two observations are few steps apart.

    An exploration bonus that needs this network adds it anyway, with the default options.

    Args:
        init_from: A run folder, checkpoint or MLflow run id to take the network's initial weights from.
            Default: random weights.
    """

    forwards_to = DistanceLearner

    def __init__(self, init_from: str | None = None, **kwargs: Any) -> None:
        self.init_from, self.learner = init_from, DistanceLearner(**kwargs)
        self.take_options(DistanceLearning, "distance", kwargs | {"init_from": init_from})


class LocomotionLearning(_Learning):
    """Trains a network beside the agent that predicts the action which leads to a nearby observation.

    Args:
        init_from: A run folder, checkpoint or MLflow run id to take the network's initial weights from.
            Default: random weights.
    """

    forwards_to = LocomotionLearner

    def __init__(self, init_from: str | None = None, **kwargs: Any) -> None:
        self.init_from, self.learner = init_from, LocomotionLearner(**kwargs)
        self.take_options(LocomotionLearning, "locomotion", kwargs | {"init_from": init_from})
