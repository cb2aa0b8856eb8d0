"""What a folder of the package adds to the registry. Classes are named `module:Class`, inside that folder."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field


class Stage(enum.IntEnum):
    """Callbacks run in this order, and within a stage in the registry's."""

    RECORD, EXTEND, EVALUATE, STEER, OBSERVE, SAVE = range(6)


@dataclass(frozen=True)
class Section:
    """A heading of `fit`'s options, and the callback that takes them."""

    callback: str
    stage: Stage
    #: An option to show in messages.
    example: str
    #: The callback is left out until one of these is set. An `enabled` here is not one of its arguments.
    switches: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.callback.rpartition(":")[2]

    @property
    def learning(self) -> bool:
        """Whether it acts only through further training."""
        return Stage.RECORD < self.stage < Stage.OBSERVE

    def is_on(self, options: Mapping[str, object]) -> bool:
        if "enabled" in self.switches and options.get("enabled") is False:
            return False
        values = [options.get(name) for name in self.switches]
        return not values or any(value not in (None, {}) for value in values)


@dataclass(frozen=True)
class Parts:
    #: By the short name that `--model` takes beside the class's own.
    algorithms: dict[str, str] = field(default_factory=dict)
    #: By their key in a config. A list of callbacks would be replaced by a second config file.
    sections: dict[str, Section] = field(default_factory=dict)
    #: By the name that checkpoints hold, which stays wherever the class moves.
    policies: dict[str, str] = field(default_factory=dict)
    #: By the name that `--explore.bonus` takes.
    bonuses: dict[str, str] = field(default_factory=dict)
    #: Stages between observations and the encoder, by the policy's option that asks for one.
    preprocessors: dict[str, str] = field(default_factory=dict)
