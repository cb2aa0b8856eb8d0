"""Tests of the GPU paths. Those marked `gpu` need a real one, and run only when `-m` asks for them."""

import os
import sys

import pytest
import torch

from tests.support.pretend_gpu import pretend_gpu

#: A rehearsal of `make test-gpu`: the GPU is pretended, or where that cannot be, the CPU stands in.
REHEARSAL = os.environ.get("LIGHTNING_RL_TEST_DEVICE") == "cpu"


def asked_for(config):
    expression = config.getoption("markexpr")
    return "gpu" in expression and "not gpu" not in expression


def pytest_configure(config):
    if asked_for(config):
        if not (REHEARSAL or torch.cuda.is_available()):
            raise pytest.UsageError(
                f"torch {torch.__version__} in {sys.executable} sees no CUDA device, so no GPU test can run. "
                "To rehearse them on the CPU: make test-gpu DEVICE=cpu"
            )
        sys.modules["mlflow"] = None  # These tests must run where it is not installed.


def pytest_collection_modifyitems(config, items):
    if not asked_for(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_gpu(request):
    """Runs a test on a pretended GPU, and again on a real one. Its value says which this is."""
    if request.param == "cuda" and not REHEARSAL:
        yield True
    else:
        with pretend_gpu():
            yield False


@pytest.fixture
def device():
    """For a test that is marked `gpu`, and that a pretended one cannot serve."""
    return "cpu" if REHEARSAL else "cuda"
