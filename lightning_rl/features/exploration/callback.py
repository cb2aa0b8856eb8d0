"""Adding an exploration bonus to an algorithm."""

import inspect
from collections.abc import Sequence

from lightning_rl.config.registry import BONUSES
from lightning_rl.core.bonus import Bonus
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.imports import import_object


def _options(bonus: type[Bonus]) -> set[str]:
    bases = (base for base in bonus.__mro__ if issubclass(base, Bonus))
    return {name for base in bases for name in inspect.signature(base).parameters}


def _bonus_class(name: str) -> type[Bonus]:
    found = import_object(path) if {".", ":"} & set(path := BONUSES.get(name.lower(), name)) else None
    if not (isinstance(found, type) and issubclass(found, Bonus)):
        hint = suggest(name, BONUSES) or f" Use {', '.join(BONUSES)} or the path of a subclass of Bonus."
        raise ConfigError(f"There is no bonus {name}.{hint}")
    return found


class Exploration(RunCallback):
    """Adds an exploration bonus to the reward that the algorithm learns from. Logged returns exclude it.

    Args:
        bonus: The kind of bonus: `rnd` (random network distillation), `icm` (intrinsic curiosity module),
            `episodic` (distance from the places seen in this episode), `landmarks` (a reward for each new
            place in this episode), or the import path of a subclass of `kit.Bonus`.
        scale: The factor by which the bonus is multiplied. Default: 0.01 for `rnd`, 0.05 for `icm`, 0.1 for
            `episodic`, 1 for `landmarks`.
        reward_coef: The factor by which the environment's reward is multiplied; 0 leaves only the bonus.
            Default: 1.
        cap: For `icm`, the largest bonus of a step. Default: 0.1.
        lr: For `icm` and `rnd`, the learning rate of their networks. Default: 0.001.
        hidden: For `icm` and `rnd`, the widths of their hidden layers. Default: `[128]`.
        features: For `icm` and `rnd`, the size of an observation's embedding. Default: 32.
        memory_size: For `episodic` and `landmarks`, the most observations that an episode's memory holds.
            When it is full, `episodic` replaces one at random and `landmarks` takes no more. Default: 200.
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
        self.take_options(Exploration, "explore", given | {"bonus": bonus})

    def join(self, run: Run) -> None:
        run.add_ons.add("explore")
        self.bonus.join_extensions(run.algorithm)
