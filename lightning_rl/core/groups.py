"""Observation groups: the keys of a Dict observation that an actor and a critic each read."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lightning_rl.envs.tasks import TASK_KEY
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.spaces import MASK, Spaces
from lightning_rl.spaces.layout import DESIRED

#: What batched simulators call the actor's group and the critic's.
USUAL = ("policy", "critic")
#: What the agent is asked to do. By default, both read it.
ORDERS = (TASK_KEY, DESIRED)

Keys = Sequence[str | int]


class Groups(NamedTuple):
    """None is every key. If both are None, the actor and the critic share one encoder."""

    actor_obs: list[str] | None = None
    critic_obs: list[str] | None = None

    @property
    def apart(self) -> bool:
        return self != Groups()

    def or_usual(self, spaces: Spaces, options: Collection[str]) -> "Groups":
        """With a simulator's own groups for those of `options` that are not set."""
        if not has_usual(spaces):
            return self
        orders = [key for key in ORDERS if key in spaces.keys]
        usual = {name: [key, *orders] for name, key in zip(self._fields, USUAL, strict=True)}
        return self._replace(**{name: usual[name] for name in options if getattr(self, name) is None})


def has_usual(spaces: Spaces) -> bool:
    return set(USUAL) <= set(spaces.keys)


def read_keys(option: str, given: Any) -> list[str] | None:
    """As text, with a lone key as a list of one."""
    if given is None:
        return None
    if not (
        keys := list(map(str, given if isinstance(given, Iterable) and type(given) is not str else [given]))
    ):
        raise ConfigError(f"--model.{option} must list at least one key.")
    return keys


def narrowed(spaces: Spaces, keys: Sequence[str] | None, option: str) -> Spaces:
    """The spaces as a reader of these keys knows them."""
    if keys is None:
        return spaces
    if not spaces.keys:
        raise ConfigError(
            f"--model.{option} needs a Dict observation, but this one is {spaces.observation.space}."
        )
    if (unknown := next((key for key in keys if key not in spaces.keys), None)) is not None:
        raise ConfigError(
            f"--model.{option} names {unknown}, but the observation's keys are {', '.join(spaces.keys)}."
            f"{suggest(unknown, spaces.keys)}"
        )
    if not (chosen := spaces.only(keys)).inputs:
        raise ConfigError(f"--model.{option} leaves nothing to read: {', '.join(keys)} is text or a mask.")
    return chosen


def remarks(spaces: Spaces, asked: Groups, used: Groups, name: str) -> Iterator[str]:
    """What a user did not ask for of how the algorithm `name` reads an observation with the usual groups."""
    if chosen := {option: keys for option, keys in used._asdict().items() if keys != getattr(asked, option)}:
        flags = " and ".join(f"--model.{option} [{','.join(keys)}]" for option, keys in chosen.items())
        read = {*(used.actor_obs or ()), *(used.critic_obs or ()), *USUAL, MASK}
        unread = ", ".join(key for key in spaces.keys if key not in read)
        yield f"The observation has the keys policy and critic, so {name} takes {flags}." + (
            f" It does not read {unread}." * bool(unread)
        )
    elif has_usual(spaces) and used.actor_obs is None:
        yield f"This {name}'s policy reads every key of the observation, so it needs critic to act."
