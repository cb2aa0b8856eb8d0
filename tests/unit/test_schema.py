import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl.config.schema import Count, Positive, Requires, UsedWith, check_options
from lightning_rl.errors import ConfigError


def part(
    rate: Positive | None = 1.0,
    widths: Sequence[Count] = (4,),
    kind: Literal["a", "b"] = "a",
    goal: float | None = None,
    decay: Annotated[float, Requires("goal")] = 0.0,
    depth: Annotated[Count, UsedWith("kind", "b")] = 2,
):
    check_options(part, "part", locals())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rate": 0}, "--part.rate must be above 0, but is 0."),
        ({"rate": math.nan}, "--part.rate must be above 0, but is nan."),
        ({"rate": "fast"}, "--part.rate must be above 0, but is fast."),
        ({"widths": [8, 0]}, "--part.widths must be at least 1, but is 0."),
        ({"widths": np.array([8, -1])}, "--part.widths must be at least 1, but is -1."),
        ({"kind": "c"}, "--part.kind must be one of a, b, but is c."),
        ({"decay": 0.5}, "--part.decay needs --part.goal."),
    ],
)
def test_a_message_is_derived_from_the_annotation(given, message):
    with pytest.raises(ConfigError) as raised:
        part(**given)
    assert str(raised.value) == message


@pytest.mark.parametrize(
    ("given", "notices"),
    [
        ({"rate": None, "widths": []}, []),
        ({"rate": torch.tensor(0.1), "widths": range(1, 3)}, []),
        ({"decay": 0.5, "goal": 0}, []),
        ({"depth": 3, "kind": "b"}, []),
        ({"depth": 3}, ["--part.depth has no effect without --part.kind b."]),
    ],
)
def test_what_passes(given, notices, caplog):
    part(**given)
    assert caplog.messages == notices


def test_none_is_no_choice_unless_the_annotation_allows_it():
    with pytest.raises(ConfigError, match="must be one of"):
        rl.Goals(relabel=None)
    assert rl.Evaluation(metric=None).metric is None
