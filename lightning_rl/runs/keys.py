"""Names of metrics, parameters and tags, in the few characters that MLflow takes."""

import hashlib
import re
import sys
from collections.abc import Container, Mapping
from typing import TypeVar

MAX_LENGTH = 250
#: Whether MLflow takes them on this system.
COLONS = sys.platform != "win32"
T = TypeVar("T")


def safe_key(name: str, colons: bool | None = None) -> str:
    """A name that MLflow accepts. Different names can have the same one."""
    refused = r"[^\w .:/-]" if (COLONS if colons is None else colons) else r"[^\w ./-]"
    parts = re.sub(refused, "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")[:MAX_LENGTH]


def distinct_key(name: str, colons: bool | None = None) -> str:
    """For a name whose `safe_key` another has taken."""
    suffix = f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    return safe_key(name, colons)[: MAX_LENGTH - len(suffix)] + suffix


def key_among(keys: Container[str], name: str) -> str:
    """The key that a run gave to a name, on whichever system it ran."""
    spellings = (spell(name, colons) for spell in (distinct_key, safe_key) for colons in (True, False))
    return next((key for key in spellings if key in keys), safe_key(name))


class Keys:
    """Gives each name a key of its own. `given` holds them by name, and is kept up to date."""

    def __init__(self, given: dict[str, str] | None = None) -> None:
        self.given = {} if given is None else given
        self._taken = set(self.given.values())

    def rename(self, values: Mapping[str, T]) -> dict[str, T]:
        # Of names that come together, one that needs no change goes first.
        for name in sorted(
            values.keys() - self.given.keys(), key=lambda name: (safe_key(name) != name, name)
        ):
            key = self.given[name] = distinct_key(name) if safe_key(name) in self._taken else safe_key(name)
            self._taken.add(key)
        return {self.given[name]: value for name, value in values.items()}
