"""Options that add exploration's extensions to an algorithm."""

import inspect
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.warm_start import earlier_run, read_like_earlier_run
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.extensions.bonus import Bonus
from lightning_rl.extensions.icm import ICM
from lightning_rl.extensions.places import Episodic, Landmarks, PlaceBonus
from lightning_rl.extensions.reachability import DistanceLearner, LocomotionLearner, TrailLearner
from lightning_rl.extensions.rnd import RND
from lightning_rl.imports import import_object
from lightning_rl.loading import weights_under
from lightning_rl.spaces import Spaces

BONUSES: dict[str, type[Bonus]] = {"icm": ICM, "rnd": RND, "episodic": Episodic, "landmarks": Landmarks}


def _options(bonus: type[Bonus]) -> set[str]:
    bases = (base for base in bonus.__mro__ if issubclass(base, Bonus))
    return {name for base in bases for name in inspect.signature(base).parameters}


def _bonus_class(name: str) -> type[Bonus]:
    found = BONUSES.get(name.lower()) or (import_object(name) if {".", ":"} & set(name) else None)
    if not (isinstance(found, type) and issubclass(found, Bonus)):
        hint = suggest(name, BONUSES) or f" Use {', '.join(BONUSES)} or the path of a subclass of Bonus."
        raise ConfigError(f"There is no bonus {name}.{hint}")
    return found


class Exploration(Callback):
    """Adds a bonus to the reward that the algorithm learns from. Unset options take the bonus's defaults.

    Args:
        bonus: icm, rnd, episodic, landmarks, or the class path of your own.
        scale: Multiplies the bonus.
        reward_coef: Multiplies the environment's reward; 0 leaves only the bonus. Default: 1.
        cap: For icm: the largest bonus.
        lr: For icm and rnd: the learning rate of their networks.
        hidden: For icm and rnd: layer widths.
        features: For icm and rnd: the size of an observation's embedding.
        memory_size: For episodic and landmarks: the most observations that an episode's memory holds.
    """

    fixed_options = frozenset({"bonus", "hidden", "features", "memory_size"})

    def __init__(
        self,
        bonus: str = "rnd",
        scale: float | None = None,
        reward_coef: float | None = None,
        cap: float | None = None,
        lr: float | None = None,
        hidden: Sequence[int] | None = None,
        features: int | None = None,
        memory_size: int | None = None,
    ) -> None:
        given = {k: v for k, v in locals().items() if v is not None and k not in ("self", "bonus")}
        kind = _bonus_class(bonus)
        if foreign := [name for name in given if name not in _options(kind)]:
            raise ConfigError(f"--explore.{foreign[0]} does not apply to the {bonus} bonus.")
        self.bonus = kind(**given)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        pl_module.extensions["bonus"] = self.bonus
        if isinstance(self.bonus, PlaceBonus) and "distance" not in pl_module.extensions:
            pl_module.extensions["distance"] = DistanceLearner()


class _Learning(Callback):
    fixed_options = TrailLearner.fixed_options | {"enabled", "init_from"}

    learner: TrailLearner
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
