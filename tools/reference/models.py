"""`model-options.md`: each algorithm's options, from the parser of `--model.help`."""

from collections.abc import Iterator

import lightning_rl
from lightning_rl.algorithms.dreamer.world_model import SIZES, Size
from lightning_rl.cli.common.lightning_cli import model_parser
from lightning_rl.config.registry import ALGORITHMS, MODELS
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.batches import Needs
from lightning_rl.networks.encoders import DefaultEncoder
from tools.reference.docstrings import description
from tools.reference.markdown import listed, page, table
from tools.reference.rows import Row, argument_rows, flag_rows, options_table

INTRODUCTION = (
    "`--model NAME` chooses the algorithm, and `--model.help NAME` prints the same text as this page. From "
    "Python, the options are the arguments of the class of that name. The *budget* is `--steps`, and a "
    "*round* is one rollout with the updates that follow it. The other options are in "
    "[Options of fit](options.md)."
)
COMMON = "Where an algorithm gives one of these another default or meaning, its own table lists it again."
CRITIC = "The actor-critic algorithms take these too."


def rows_of(kind: type[lightning_rl.Algorithm]) -> dict[str, Row]:
    """With those that it inherits."""
    return flag_rows(model_parser(kind), "model")


def _collecting(needs: Needs) -> Iterator[str]:
    """The defaults that an algorithm gives to options outside `--model`."""
    if needs.learns_from == "dataset":
        yield "It learns only from a data set, which `--data.dataset` names."
        return
    either = "It can also learn from a data set. " * (needs.learns_from == "either")
    yield f"{either}In an environment, it sets these defaults of [other options](options.md#data):"
    shared_out = " ÷ the number of copies, rounded up" * (needs.round_steps > 1)
    values = {
        "data.num_envs": f"{needs.num_envs:,}",
        "data.rollout_steps": f"{needs.round_steps:,}{shared_out}",
    }
    if replay := needs.replay:
        values["data.warmup_steps"] = f"{replay.warmup_steps:,}"
        values["data.buffer_size"] = f"{replay.buffer_size:,}, or what fits in 2 GiB if that is less"
        values["ratio.updates_per_step"] = f"{replay.updates_per_step:g}"
    yield table(["Option", "Default"], ([f"`--{name}`", value] for name, value in values.items()))


def _sizes() -> str:
    rows = ([f"`{name}`", *(f"{value:,g}" for value in size)] for name, size in SIZES.items())
    return table([f"`{name}`" for name in ("size", *Size._fields)], rows)


def _section(name: str, common: dict[str, Row], critic: dict[str, Row]) -> Iterator[str]:
    kind = getattr(lightning_rl, name)
    rows, shared = rows_of(kind), common | critic
    yield from (f"## {name}", *description(kind))
    yield options_table(row for key, row in rows.items() if row != shared.get(key))
    groups = {"[common options](#common-options)": common, "[critic options](#critic-options)": critic}
    links = [f"the {link}" for link, group in groups.items() if group.keys() & rows.keys()]
    notes = [f"It also takes {' and '.join(links)}." if links else "It takes none of the common options."]
    if aliases := [alias for alias, meant in MODELS.items() if meant == name and alias != name.lower()]:
        notes.append(f"`--model` also knows it as {listed(aliases)}.")
    yield from (" ".join(notes), *_collecting(kind().needs))
    if name == "DreamerV3":
        yield from ("### DreamerV3 sizes", "The defaults that each `--model.size` gives.", _sizes())


def text() -> str:
    common = rows_of(lightning_rl.Algorithm)
    critic = {name: row for name, row in rows_of(ActorCritic).items() if name not in common}
    encoder = argument_rows(DefaultEncoder, python=False, prefix="--model.encoder_kwargs.")
    del encoder["shapes"]  # The policy supplies it.
    parts = [INTRODUCTION, "## Common options", COMMON, options_table(common.values())]
    parts += ["### Critic options", CRITIC, options_table(critic.values())]
    parts += ["### Built-in encoder options", *description(DefaultEncoder), options_table(encoder.values())]
    parts += [part for name in ALGORITHMS for part in _section(name, common, critic)]
    return page("Algorithm options", parts)
