"""What a bare word means: a number, a count or, for some options, the text itself."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, get_args, get_origin

from lightning_rl.config.schema import members
from lightning_rl.errors import notice_once

NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?$")
SHORT_COUNT = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kKmM])")
#: Options whose flag is never read as YAML.
VERBATIM = re.compile(
    r"""run_dir | init_weights | model(\.teacher)? | data\.env | eval\.task | runners\.ray_address
    | (\w+\.)?\w+_from | trainer\.default_root_dir | mlflow\.(experiment | run_name | tags\..+)""",
    re.VERBOSE | re.DOTALL,
)
#: Options that hold text, or lists of it. Their annotations say so too, but reading those imports torch.
TEXT = re.compile(
    VERBATIM.pattern
    + r"""| mlflow\.tracking_uri | model\.((critic_)?encoder | keys) | explore\.bonus | vae\.keys
    | agents\.opponents | agents\.(policies\..+|opponents)\.(run | function | agent | name)
    | data\.(info_keys | wrappers | tasks(\.env | \.name)? | (dataset | prefill)(\.policies(\.policy)?)?)
    | trainer\.(logger | callbacks | profiler)\.(name | project | version | experiment_name | run_name
        | tags(\..+)? | save_dir | dirpath | filename | monitor)""",
    re.VERBOSE | re.DOTALL,
)
#: Those of them that also take a whole number. It stays one if that loses nothing, unlike `007`.
NUMBERED = ("eval.task", "data.tasks.name", "trainer.logger.version")
#: Counts inside options that have no annotation.
COUNTS = re.compile(r"data\.(tasks\.steps|(dataset|prefill)\.(episodes|max_steps))")
#: Arguments of the user's code. Their types are unknown, so nothing would refuse the wrong one.
ARGUMENTS = re.compile(
    r"(data\.(env_kwargs|wrappers|tasks\.(kwargs|wrappers|set))|model\.(critic_)?encoder_kwargs)\."
)
#: Spellings that look like another value but are text in YAML, and what to write for that value.
LOOKALIKES = {
    r"None": "null for no value",
    r"""\(\s*([-+.\d'"(\[].*|[^()]*,.*|\))|[-+]?[\d.]+(\s*,\s*[-+]?[\d.]+)+,?""": "[4, 4] for a list",
    r"[-+]?inf|float\(.[-+]?inf.\)": ".inf or -.inf for infinity",
    r"nan|NaN": ".nan for NaN",
    r"\d+(\.\d+)?[kKM]|[\d.]+\s*(/|\*\*?)\s*[\d.]+": "the number in full for a number",
}


def parse_number(text: str) -> int | float:
    """`1e6` and `1_000` are integers, `3e-4` and `2.0` are floats, and `010` is ten."""
    if not re.search(r"[.eE]", text):
        return int(text)
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 2**53 else value


def as_count(value: Any) -> Any:
    """`100000.0`, `100k` and `0.1M` as an integer, and anything else as it is."""
    number = value
    if isinstance(value, str) and (short := SHORT_COUNT.fullmatch(value)):
        number = float(Decimal(short[1]) * (1000 if short[2] in "kK" else 1_000_000))
    elif isinstance(value, str) and NUMBER.match(value) and len(value) < 32:
        number = parse_number(value)
    if isinstance(number, float):
        return int(number) if number.is_integer() and abs(number) < 2**53 else value
    return number


def with_counts(value: Any, hint: object) -> Any:
    """Read counts wherever the annotation takes a whole number, and neither a fraction nor text."""
    kinds = members(hint)
    if isinstance(value, list):
        items = [get_args(kind)[0] for kind in kinds if get_origin(kind) in (list, tuple, Sequence)]
        return [with_counts(part, items[0]) for part in value] if len(items) == 1 else value
    return as_count(value) if int in kinds and float not in kinds and str not in kinds else value


def stays_text(name: str, word: str) -> bool:
    return bool(TEXT.fullmatch(name)) and not (name in NUMBERED and re.fullmatch(r"0|[1-9]\d*", word))


def meant_by(text: str) -> str | None:
    return next((advice for form, advice in LOOKALIKES.items() if re.fullmatch(form, text[:200])), None)


def note_lookalike(name: str, text: str) -> None:
    """For text that was typed without quotes."""
    if ARGUMENTS.match(name) and (advice := meant_by(text)):
        notice_once(
            f"--{name} is the text {text}. Write {advice}; or, to mean the text, \"'{text}'\" in a flag "
            f"and '{text}' in a file."
        )


def map_text(change: Callable[[str], Any], value: Any) -> Any:
    """Change every text in a config, but not its keys."""
    if isinstance(value, dict):
        return {key: map_text(change, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(change, part) for part in value]
    return change(value) if isinstance(value, str) else value


def escape(value: Any) -> Any:
    """A resolved config in the form that resolves to it: OmegaConf reads `\\${` as `${`."""
    return map_text(lambda text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text), value)


def unescape(value: Any) -> Any:
    return map_text(lambda text: re.sub(r"(?<!\\)((?:\\\\)*)\\\$\{", _halved, text), value)


def _halved(backslashes: re.Match[str]) -> str:
    return backslashes[1][::2] + "${"
