"""An optimiser's state across a resume."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import nn
from torch.optim import Optimizer

from lightning_rl.imports import plain

#: Our entries, in a parameter group and beside the groups.
CONFIGURED, NAMES = "configured", "parameter_names"


def make_resumable(optimizer: Optimizer, owner: nn.Module) -> None:
    """Have its state go by the names that `owner` gives its parameters, where torch goes by their order.

    A group's saved settings are restored only if the options still give the ones that it began with.
    """
    for group in optimizer.param_groups:
        group[CONFIGURED] = plain({key: value for key, value in group.items() if key != "params"})
    names = {param: name for name, param in owner.named_parameters()}
    optimizer.register_state_dict_post_hook(partial(_save, names))
    optimizer.register_load_state_dict_pre_hook(partial(_load, names))


def _save(names: Mapping[nn.Parameter, str], optimizer: Optimizer, saved: dict[str, Any]) -> None:
    # A rate from `np.interp` would save, and then fail to load.
    saved["param_groups"] = apply_to_collection(saved["param_groups"], np.generic, np.generic.item)
    saved[NAMES] = [list(map(names.get, group["params"])) for group in optimizer.param_groups]


def _load(names: Mapping[nn.Parameter, str], optimizer: Optimizer, saved: dict[str, Any]) -> None:
    groups = saved["param_groups"] = list(saved["param_groups"])
    for place, (theirs, mine) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        order, wanted = theirs["params"], list(map(names.get, mine["params"]))
        known = dict(zip(saved[NAMES][place], order, strict=True)) if NAMES in saved else {}
        if len(known) == len(order) and known.keys() == set(
            wanted
        ):  # Else only the order says which is which.
            order = [known[name] for name in wanted]
        groups[place] = (theirs if theirs.get(CONFIGURED) == mine.get(CONFIGURED) else mine) | {
            "params": order
        }
