"""An environment's two spaces, as an agent knows them."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from lightning_rl.errors import ConfigError, suggest
from lightning_rl.spaces.description import describe_space, restore_space
from lightning_rl.spaces.images import Channels, guess_by_shorter_end
from lightning_rl.spaces.layout import MASK, Layout, Leaf, children, label
from lightning_rl.spaces.masks import MaskReader

#: What other libraries call a mask.
MASK_LIKE = re.compile(r"action_?masks?|(legal|valid|avail|available)_(actions|moves)", re.IGNORECASE)


@dataclass(frozen=True)
class Spaces:
    """The observation and action spaces of an environment, in the form that networks need.

    Algorithms work with flat actions: the continuous values, in units where finite bounds are ±1, and then
    the index of each discrete choice.

    Attributes:
        continuous: The number of continuous values in an action.
        choices: The number of options of each discrete choice in an action.
        masked: Whether the environment gives an action mask, so that not every option is always valid.
    """

    observation: Layout
    action: Layout
    masked: bool = False
    _: KW_ONLY
    #: The action space in the environment's own order, which a flat mask follows. Default: `action`.
    declared: Layout | None = None
    #: False if masks were turned off; and in format 1, which knew fewer of their forms.
    heeds_masks: bool = True

    def __post_init__(self) -> None:
        if self.action.skipped:
            raise ConfigError(f"Text actions are not supported: {self.action.space}.")
        if self.masked and not self.choices:
            raise ConfigError(
                "The environment gives an action mask, but has no discrete actions. "
                "Pass --data.action_masks false."
            )

    @cached_property
    def mask_leaves(self) -> list[Leaf]:
        """The observation's leaves that hold the mask: one, or one for each part of the action."""
        depth = 1 if self.heeds_masks else None
        return [leaf for leaf in self.observation.leaves if self.masked and leaf.path[:depth] == (MASK,)]

    @cached_property
    def read_mask(self) -> MaskReader:
        return MaskReader(self.action, self.declared or self.action)

    @cached_property
    def mask_sources(self) -> np.ndarray:
        """For each stored flag, its place among the numbers of the environment's mask; −1 if always set."""
        if not self.mask_leaves:
            return self.read_mask.order
        return self.read_mask.sources(self.observation.space, self.mask_leaves)

    @cached_property
    def inputs(self) -> list[Leaf]:
        """The observation's leaves that networks read."""
        masks = {leaf.name for leaf in self.mask_leaves}
        return [leaf for leaf in self.observation.leaves if leaf.name not in masks]

    @cached_property
    def fields(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each array of a stored observation: the inputs, then any mask."""
        fields = {leaf.name: (leaf.shape, leaf.stored_dtype) for leaf in self.inputs}
        if self.masked:
            fields[MASK] = ((sum(self.choices),), np.dtype(bool))
        return fields

    @cached_property
    def frame_bytes(self) -> int:
        """The size of a stored observation."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.fields.values())

    @cached_property
    def continuous(self) -> int:
        """How many numbers an action has. They come first in a flat action."""
        return sum(leaf.size for leaf in self.action.leaves if leaf.kind != "discrete")

    @cached_property
    def choices(self) -> list[int]:
        """The number of options of each discrete choice. Their indices end a flat action."""
        return [count for leaf in self.action.leaves if leaf.kind == "discrete" for count in leaf.counts]

    @cached_property
    def choice_starts(self) -> np.ndarray:
        """Where each choice's options begin in a stored mask."""
        return np.cumsum([0, *self.choices[:-1]])

    @cached_property
    def expects_no_mask(self) -> bool:
        """Whether a mask that turned up now would be wanted, and ignored."""
        return self.heeds_masks and not self.masked and bool(self.choices)

    @property
    def action_size(self) -> int:
        return self.continuous + len(self.choices)

    @property
    def has_images(self) -> bool:
        return any(leaf.channels != "none" for leaf in self.inputs)

    def summary(self) -> str:
        return f"{self.observation.space} and {self.action.space}{' under a mask' * self.masked}"

    def remarks(self) -> Iterator[str]:
        """What a user may not expect of how these observations are read."""
        if self.observation.skipped:
            yield f"The agent does not see text, so it ignores {', '.join(self.observation.skipped)}."
        for leaf in self.inputs:
            if leaf.kind == "box" and leaf.dtype == np.uint8 and len(leaf.shape) == 4:
                yield (
                    f"{label(leaf.path)} has four axes, so it is read as a vector and not as an image. "
                    "To stack frames, use --model.frame_stack instead of a wrapper."
                )
            if self.expects_no_mask and any(MASK_LIKE.fullmatch(str(key)) for key in leaf.path):
                yield (
                    f"{label(leaf.path)} is read as an ordinary input. To have it obeyed as an action mask, "
                    f"give it as {label((MASK,))}."
                )

    def like(self, other: "Spaces") -> "Spaces":
        """These spaces as weights that were trained on `other` need them: with parts matched by name."""
        return Spaces(
            self.observation.like(other.observation),
            self.action.like(other.action),
            self.masked and (other.masked or other.heeds_masks),
            declared=self.declared or self.action,
            heeds_masks=self.heeds_masks and other.heeds_masks,
        )

    @cached_property
    def keys(self) -> list[str]:
        """A Dict observation's own keys, as text; none for any other."""
        space = self.observation.space
        return list(map(str, children(space) or ())) if isinstance(space, Dict) else []

    def only(self, keys: Collection[str] | None) -> "Spaces":
        """With those of a Dict observation's keys that are listed, and any mask. None is all of them."""
        if keys is None or not self.keys:
            return self
        if (wanted := frozenset([*keys, *[MASK] * self.masked])) not in self._parts:
            self._parts[wanted] = replace(self, observation=self.observation.only(wanted))
        return self._parts[wanted]

    @cached_property
    def _parts(self) -> dict[frozenset[str], "Spaces"]:
        """`predict` asks for one at every step."""
        return {}

    def same_as(self, other: "Spaces") -> bool:
        """Whether networks built for the one are those built for the other."""
        mine, theirs = self.describe(), other.describe()
        alike = all(mine[key] == theirs[key] for key in ("observation", "action", "masked", "channels"))
        return alike and len(self.inputs) == len(other.inputs)

    def serves(self, other: "Spaces") -> bool:
        """Whether weights made for these can act in `other`, whose actions' bounds may lie within ours."""

        def signature(spaces: Spaces) -> object:
            actions = [(leaf.signature, leaf.dtype.kind) for leaf in spaces.action.leaves]
            return [(leaf.name, leaf.signature) for leaf in spaces.inputs], actions

        pairs = zip(self.action.leaves, other.action.leaves, strict=True)
        return signature(self) == signature(other) and all(
            (a.low >= b.low).all() and (a.high <= b.high).all() for a, b in pairs
        )

    def with_images(self, choice: Channels | Mapping[str, Channels] | None) -> "Spaces":
        """Under `--model.images`: one value for whatever could be a picture, or values by leaves' names."""
        if choice is None:
            return self
        able = {
            x.name: x for x in self.inputs if len(x.shape) in (2, 3) and (x.kind != "discrete" or x.binary)
        }
        if isinstance(choice, str):
            # Beside a picture with channels, a table is more likely a table.
            axes = 2 if choice == "none" else max((len(leaf.shape) for leaf in able.values()), default=2)
            choice = {name: choice for name, leaf in able.items() if len(leaf.shape) >= axes}
        if not able or choice.keys() - able.keys():
            name = next((name for name in choice if name not in able), None)
            found = f"{name} is not one.{suggest(name, able)}" if name else "the observation has none."
            raise ConfigError(
                f"--model.images needs a Box or MultiBinary with two or three axes, and {found}"
            )
        channels = {leaf.path: choice.get(leaf.name, leaf.channels) for leaf in self.observation.leaves}
        return replace(self, observation=Layout(self.observation.space, channels))

    def by_shorter_ends(self) -> "Spaces":
        """With pictures guessed as in format 1."""
        boxes = (leaf for leaf in self.observation.leaves if leaf.kind != "discrete")
        channels = {leaf.path: guess_by_shorter_end(leaf.low, leaf.high) for leaf in boxes}
        return replace(self, observation=Layout(self.observation.space, channels))

    def describe(self) -> dict[str, Any]:
        """Plain data from which `from_description` rebuilds these spaces without unpickling."""
        action = describe_space(self.action.space)
        declared = describe_space((self.declared or self.action).space)
        return {
            "observation": describe_space(self.observation.space),
            "action": action,
            "masked": self.masked,
            "channels": [leaf.channels for leaf in self.observation.leaves],
            "declared": None if declared == action else declared,
            "heeds_masks": self.heeds_masks,
        }

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Spaces":
        """A description with only the first three entries is read by the rules that its weights knew."""
        observation = Layout(restore_space(data["observation"]))
        paths = [leaf.path for leaf in observation.leaves]
        spaces = cls(
            Layout(observation.space, dict(zip(paths, data.get("channels", ()), strict=False))),
            Layout(restore_space(data["action"])),
            data["masked"],
            declared=Layout(restore_space(data["declared"])) if data.get("declared") else None,
            heeds_masks=data.get("heeds_masks", False),
        )
        return spaces if "channels" in data else spaces.by_shorter_ends()
