"""OmegaConf's `${...}`, under limits that it has no public way to set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from lightning_rl.config.loader import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from lightning_rl.errors import ConfigError

LIMITS = {"references": 5_000, "values": MAX_VALUES, "characters": MAX_BYTES}
#: Of references that lead to references, or that stand inside one.
MAX_CHAIN = 16
Place = tuple[Any, ...]


class _Budget:
    def __init__(self) -> None:
        self.left, self.chain = dict(LIMITS), 0

    def spend(self, unit: str, amount: int = 1) -> None:
        self.left[unit] -= amount
        if self.left[unit] < 0:  # OmegaConf lets this error through as it is.
            raise InterpolationResolutionError(f"${{...}} expands to more than {LIMITS[unit]:,} {unit}")

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Every reference passes through this method, also one with a computed key or a resolver."""
        visit = GrammarVisitor.visitInterpolation

        def charged(visitor: GrammarVisitor, reference: Any) -> Any:
            self.spend("references")
            self.chain += 1
            try:
                if self.chain > MAX_CHAIN:
                    raise RecursionError
                found = visit(visitor, reference)
            finally:
                self.chain -= 1
            self.spend("characters", len(str(found)))
            return found

        GrammarVisitor.visitInterpolation = charged  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]

    def unpack(self, value: Any, depth: int = 0) -> Any:
        self.spend("values")
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, DictConfig):
            return {key: self.unpack(value[key], depth + 1) for key in value}
        return [self.unpack(part, depth + 1) for part in value] if isinstance(value, ListConfig) else value


def _references(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(part, (*place, key))
    elif isinstance(value, str) and "${" in value:
        yield place, value


def _holder(tree: Any, place: Place) -> Any:
    for key in place[:-1]:
        tree = tree[key]
    return tree


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (OmegaConfBaseException, RecursionError) as error:
        reason = str(error).partition("\n")[0][:200]
        if "RecursionError" in f"{type(error)} {reason}":
            reason = f"${{...}} is nested more than {MAX_CHAIN} levels deep"
        elif "expands to" not in reason:
            reason += ". To keep ${ as text, write \\${"
        raise ConfigError(f"Cannot resolve --{name.replace('init_args.', '')[:80]}: {reason}.") from None


def interpolate(config: dict[str, Any], context: dict[str, Any]) -> None:
    """Resolve `config` in place. References are looked up in `context`, which has all of its keys."""
    if not (references := dict(_references(config))):
        return
    names, written = {place: ".".join(map(str, place)) for place in references}, _Budget()
    for place, text in references.items():
        with _naming(names[place]):  # One by one, since an error in the whole would not say where.
            written.spend("references", text.count("${"))
            OmegaConf.create([text])
    with _naming(names[next(iter(names))]):
        tree = OmegaConf.create(context, flags={"allow_objects": True})
    with (budget := _Budget()).charging():
        for place, name in names.items():
            with _naming(name):
                _holder(config, place)[place[-1]] = budget.unpack(_holder(tree, place)[place[-1]])
