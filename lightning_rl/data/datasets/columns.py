"""Which of a file's arrays or columns hold what: as `--data.columns` says, or else by their usual names."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_rl.data.datasets.writing import Unusable
from lightning_rl.errors import ConfigError, suggest

OPTION = "--data.columns"
#: Each role, with the names that it usually goes by, in lower case and with `_` between words.
ROLES = {
    "observations": r"obs|observations?|states?",
    "actions": r"acts?|actions?",
    "rewards": r"rews?|rewards?",
    "next_observations": r"(next|new)_?(obs|observations?|states?)|(obs|observations?|states?)_next",
    "terminals": r"terminals?|terminations?|terminateds?",
    "timeouts": r"time_?outs?|truncations?|truncateds?|time_?limit_truncated",
    "dones": r"dones?",
    "episode_starts": r"episode_starts?|is_first",
    "episode_ends": r"episode_ends",
    "episodes": r"(episode|ep|eps|traj|trajectory)(s|_?ids?|_idx|_index|_num|_number)?",
    "copies": r"copy|copies|(env|worker)(_?ids?|_idx|_index)?",
    "steps": r"t|(time_?)?steps?|(step|frame)_(id|idx|index)",
    "tasks": r"tasks?|task_(id|index|name)",
}
#: These may have parts, and be spread over numbered columns.
VECTORS = ("observations", "actions", "next_observations")
FLAGS = ("terminals", "timeouts", "dones", "episode_starts")
LABELS = ("episodes", "copies", "tasks")
#: What a file's names cannot show, with the choices.
SETTINGS: dict[str, list[Any]] = {
    "axes": [["steps"], ["steps", "copies"], ["copies", "steps"], ["episodes", "steps"]],
    "autoreset": ["same_step", "next_step"],
}
#: Words which suggest that an unread name has a role, where none of the roles after them is filled.
TELLING = {
    r"term(inal|inat|s?\b)|\bdone|game over|\bdead\b": ("terminals",),
    r"trunc|time ?(out|limit)": ("timeouts",),
    r"episode|\btraj|\bep\b|\b(first|last|reset|ends?)\b": ("episodes", "timeouts", "episode_starts"),
    r"\b(next|new)\b": ("next_observations",),
    r"\brew": ("rewards",),
}
SUMMARY = re.compile(r"\b(returns?|total|mean|sum)\b")


def role_of(key: str) -> str:
    """The parts of a Dict or Tuple are under keys such as `observations/image` and `observations/0`."""
    return key.partition("/")[0]


@dataclass(frozen=True)
class Columns:
    """`--data.columns`, checked."""

    #: By key, the names or patterns that were given; none for a role that the file is said not to have.
    given: dict[str, list[str]] = field(default_factory=dict)
    axes: list[str] | None = None
    autoreset: str | None = None

    @classmethod
    def read(cls, option: Mapping[str, Any] | None) -> "Columns":
        if not isinstance(option, Mapping | None):
            raise ConfigError(f"{OPTION} must be a mapping such as {{actions: torque}}, but is {option}.")
        given, settings = dict[str, list[str]](), dict[str, Any]()
        for key, value in (option or {}).items():
            if key in SETTINGS:
                settings[key] = list(value) if isinstance(value, tuple) else value
                if settings[key] not in (None, *SETTINGS[key]):
                    choices = " or ".join(str(choice).replace("'", "") for choice in SETTINGS[key])
                    raise ConfigError(f"{OPTION}.{key} must be {choices}, but is {value}.")
            elif key in ROLES:
                given |= dict(_entries(key, value))
            else:
                meant = [role for role, usual in ROLES.items() if re.fullmatch(usual, str(key))]
                hint = f" Did you mean {meant[0]}?" if meant else suggest(str(key), [*ROLES, *SETTINGS])
                raise ConfigError(
                    f"{OPTION} has no {key}.{hint} It maps any of {', '.join(ROLES)} to the file's own names."
                )
        return cls(given, **settings)

    def denies(self, role: str) -> bool:
        return self.given.get(role) == []

    def assign(
        self, names: Sequence[str], may_guess: Callable[[str, str], bool] = lambda role, name: True
    ) -> dict[str, list[str]]:
        """By key, the file's names that hold it. `may_guess` can keep a role from a name."""
        found: dict[str, list[str]] = {}
        for key, patterns in self.given.items():
            if matched := [name for pattern in patterns for name in _matching(key, pattern, names)]:
                found |= _with_parts(key, matched, names)
        taken = {name for held in found.values() for name in held}
        free = list(dict.fromkeys(role_of(name) for name in names if name not in taken))
        for role in ROLES:
            if role not in map(role_of, self.given):
                likely = [name for name in free if may_guess(role, name)]
                if usual := [role] if role in likely else _usual(role, likely):
                    found |= _with_parts(role, usual, names)
        _check(found, names)
        return found

    def overlooked(self, names: Sequence[str], found: Mapping[str, Sequence[str]]) -> Iterator[str]:
        """Remarks on the names that are not read, and look as if they mattered."""
        settled, taken = set(map(role_of, [*found, *self.given])), {x for xs in found.values() for x in xs}
        spread = [role for role in VECTORS if role not in self.given and len(found.get(role, ())) > 1]
        doubts = defaultdict(list)
        for name in (name for name in names if name not in taken):
            plain = _plain(name)
            # Such as `obs_speed`, beside an `obs_0` and an `obs_1` that were found unasked.
            roles = [role for role in spread if re.match(f"({ROLES[role]})_", plain)]
            roles += [role for role in LABELS if role not in settled and re.fullmatch(ROLES[role], plain)]
            words = plain.replace("_", " ")
            roles += [
                xs[0] for hint, xs in TELLING.items() if re.search(hint, words) and settled.isdisjoint(xs)
            ]
            if roles and not SUMMARY.search(words):
                doubts[roles[0]].append(name)
        for role, unread in doubts.items():
            yield f"has {listing(unread)}, which is not read. For the {role}, name it with {_flag(role)}"


def listing(names: Sequence[str], most: int = 30) -> str:
    shown = [repr(name[:40]) if not name.isprintable() or not name else name[:40] for name in names[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _entries(key: str, value: Any) -> Iterator[tuple[str, list[str]]]:
    if isinstance(value, Mapping) and value and role_of(key) in VECTORS:
        for part, inner in value.items():
            yield from _entries(f"{key}/{part}", inner)
        return
    listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(type(name) in (str, int) for name in listed):
        raise ConfigError(f"{_flag(key)} must be a name, a pattern or a list of them, but is {value}.")
    yield key, list(map(str, listed))


def _flag(key: str) -> str:
    return f"{OPTION}.{key.replace('/', '.')}"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _by_number(names: list[str]) -> list[str]:
    """Names that differ only in their numbers go by those, as a file may have `x10` before `x2`."""
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name))))


def _matching(key: str, pattern: str, names: Sequence[str]) -> list[str]:
    if pattern in names or any(name.startswith(f"{pattern}/") for name in names):
        return [pattern]
    if matched := [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern.lower())]:
        return _by_number(matched)
    hint = suggest(pattern, names)
    raise Unusable(f"{_flag(key)} names {pattern}, which it lacks.{hint} It has {listing(names)}")


def _usual(role: str, names: list[str]) -> list[str]:
    spellings = defaultdict(list)
    numbered = r"(_?\d+)*" if role in VECTORS else ""
    for name in names:
        if match := re.fullmatch(f"({ROLES[role]}){numbered}", _plain(name)):
            spellings[name if match[1] == match[0] else match[1], match[1] == match[0]].append(name)
    if len(spellings) > 1:
        rivals = " or ".join(listing(group, 3) for group in spellings.values())
        raise Unusable(f"its {role} may be {rivals}. Choose with {_flag(role)}")
    return _by_number(next(iter(spellings.values()), []))


def _with_parts(key: str, chosen: list[str], names: Sequence[str]) -> dict[str, list[str]]:
    """A group's members are the parts of `key`; or in a list, they are joined like the rest."""
    known = set(names)
    members = [[x] if x in known else [name for name in names if name.startswith(f"{x}/")] for x in chosen]
    if len(chosen) == 1 and role_of(key) in VECTORS:
        return {key + name.removeprefix(chosen[0]): [name] for name in members[0]}
    return {key: [name for group in members for name in group]}


def _check(found: dict[str, list[str]], names: Sequence[str]) -> None:
    if missing := [role for role in ("observations", "actions") if role not in map(role_of, found)]:
        raise Unusable(
            f"it lacks {' and '.join(missing)}. It has {listing(names) or 'no arrays'}. Say which are the "
            f"{missing[0]} with {_flag(missing[0])}"
        )
    owners: dict[str, str] = {}
    for key, held in found.items():
        if len(held) > 1 and role_of(key) not in (*VECTORS, "episodes", "copies"):
            raise Unusable(f"{_flag(key)} must name one array or column, but matches {listing(held)}")
        for name in held if role_of(key) in VECTORS else ():
            if owners.setdefault(name, role_of(key)) != role_of(key):
                raise Unusable(f"{OPTION} takes {name} for both the {owners[name]} and the {role_of(key)}")
