"""What the leading axes of a file's arrays count, and whether their lengths agree."""

import math
from collections.abc import Collection

import numpy as np

from lightning_rl.data.datasets.columns import FLAGS, OPTION, VECTORS, role_of
from lightning_rl.data.datasets.contents import Contents
from lightning_rl.data.datasets.writing import Unusable
from lightning_rl.spaces import Key, Spaces

PLAIN, COPIED = ["steps"], ["steps", "copies"]
CHOICES = "'[steps, copies]', '[copies, steps]' or '[episodes, steps]'"


def key_of(root: str, path: tuple[Key, ...]) -> str:
    return "/".join(map(str, (root, *path)))


def find_axes(contents: Contents, wanted: Spaces | None) -> list[str]:
    """Leaves a remark where it chose, and refuses where the choice would be a guess."""
    shapes = {key: parts[0].shape for key, parts in contents.arrays.items() if key != "episode_ends"}
    key = next(key for key in shapes if role_of(key) == "observations")
    seen, acted = shapes[key], next(shape for key, shape in shapes.items() if role_of(key) == "actions")
    if contents.numbers is not None or min(map(len, shapes.values())) < 2 or seen[1] - acted[1] not in (0, 1):
        return PLAIN
    scalars = [shapes[role] for role in ("rewards", *FLAGS) if role in shapes]
    if any(shape[1] != acted[1] for shape in scalars):
        return PLAIN
    about = f"observations of shape {seen} and actions of shape {acted}"
    if scalars and acted[1] > 1:
        copied = True
    elif wanted is not None:
        own = {key_of("observations", leaf.path): leaf.shape for leaf in wanted.observation.leaves}.get(key)
        copied = own is not None and not _fits(seen[1:], own) and _fits(seen[2:], own)
    elif acted[1] == 1:
        copied = len(acted) > 2 and seen[1] == 1
    elif len(seen) == 2 or (len(seen) > 3 and seen[1] != acted[1]):
        copied = False
    else:
        raise Unusable(
            f"it has {about}, whose second axis may belong to one step, or count copies or steps. Name the "
            f"environment with --data.env, or pass {OPTION}.axes '[steps]', {CHOICES}"
        )
    if not copied:
        return PLAIN
    if acted[1] > 1 and seen[0] == acted[0]:
        if acted[1] > acted[0] or seen[1] > acted[1] or _end_in_the_last_column(contents):
            raise Unusable(
                f"it has {about}, so its steps may run along either axis. Pass {OPTION}.axes {CHOICES}"
            )
        contents.remarks.append(
            f"is read as {acted[0]:,} steps of {acted[1]:,} copies. If its steps run along the second axis, "
            f"say so with {OPTION}.axes"
        )
    return COPIED


def extra_observations(contents: Contents, axes: list[str], exempt: Collection[str]) -> int:
    """How many more observations than actions each copy has. All else must have a row for each step."""
    lead = len(axes)
    seen, others = set[tuple[int, ...]](), set[tuple[int, ...]]()
    for key in (key for key in contents.arrays if key not in exempt):
        for name, part in zip(contents.names[key], contents.arrays[key], strict=True):
            if role_of(key) not in VECTORS and math.prod(part.shape[lead:]) != 1:
                raise Unusable(f"{name} must hold one value for each step, but has shape {part.shape}")
            (seen if role_of(key) == "observations" else others).add(part.shape[:lead])
    if len(seen) > 1 or len(others) > 1 or any(len(shape) < lead for shape in seen | others):
        raise ragged(contents, axes)
    extra = np.subtract(seen.pop(), others.pop()).tolist()
    along_steps: int = extra.pop(axes.index("steps"))
    if any(extra):
        raise ragged(contents, axes)
    return along_steps


def ragged(contents: Contents, axes: list[str]) -> Unusable:
    lengths = [
        f"{name} {' × '.join(f'{size:,}' for size in part.shape[: len(axes)]) or 0}"
        for key, parts in contents.arrays.items()
        for name, part in zip(contents.names[key], parts, strict=True)
    ]
    return Unusable(
        f"its arrays must have a row for each step, but their lengths differ: {', '.join(lengths)}. Only the "
        f"observations may have one more, in all or for each episode. In {OPTION}, null leaves a key out"
    )


def _fits(shape: tuple[int, ...], own: tuple[int, ...]) -> bool:
    return shape == own or {shape, own} <= {(), (1,)}


def _end_in_the_last_column(contents: Contents) -> bool:
    """As when each row is an episode."""
    flags = [
        contents.arrays[role][0][...]
        for role in ("terminals", "timeouts", "dones")
        if role in contents.arrays
    ]
    return any(np.any(x[:, -1]) for x in flags) and not any(np.any(x[:, :-1]) for x in flags)
