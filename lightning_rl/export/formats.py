"""Writing a policy's graph as ONNX or as a `torch.export` archive, and running those bytes."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rl.errors import LightningRLError, missing_extra
from lightning_rl.export.graph import PolicyGraph
from lightning_rl.export.verify import Runner, verify

#: The ONNX metadata key, and the archive's extra file, that describes the inputs and outputs.
INTERFACE = "interface.json"
# torch specialises a size of 0 or 1, and so would fix the batch.
TRACED_BATCH = 3


class Exported(NamedTuple):
    """A file's content, and its largest deviation from the trained policy's continuous actions."""

    content: bytes
    max_error: float


def _arguments(graph: PolicyGraph) -> dict[str, Any]:
    batch = torch.export.Dim("batch", min=1)
    return {
        "args": tuple(map(torch.from_numpy, graph.zeros(TRACED_BATCH))),
        "dynamic_shapes": (tuple({0: batch} for _ in graph.inputs),),
    }


def _write_onnx(graph: PolicyGraph) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = torch.onnx.export(
        graph,
        input_names=[port.name for port in graph.inputs],
        output_names=[port.name for port in graph.outputs],
        verbose=False,
        **_arguments(graph),
    )
    assert program is not None
    # Each node carries a stack trace, with the paths of this machine.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props[INTERFACE] = json.dumps(graph.describe())
    return program.model_proto.SerializeToString()


def _open_onnx(content: bytes) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _write_pt2(graph: PolicyGraph) -> bytes:
    program, buffer = torch.export.export(graph, **_arguments(graph)), io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files={INTERFACE: json.dumps(graph.describe())})
    return buffer.getvalue()


def _open_pt2(content: bytes) -> Runner:
    module = torch.export.load(io.BytesIO(content)).module()

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = module(*map(torch.from_numpy, arrays))
        return [part.detach().numpy() for part in (results if isinstance(results, tuple) else [results])]

    return run


FORMATS: dict[str, tuple[Callable[[PolicyGraph], bytes], Callable[[bytes], Runner]]] = {
    ".onnx": (_write_onnx, _open_onnx),
    ".pt2": (_write_pt2, _open_pt2),
}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals. What matters to a user, `verify` finds."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def export(graph: PolicyGraph, suffix: str) -> Exported:
    """The content of a `.onnx` or `.pt2` file, once it has been loaded back and has acted like the policy."""
    if suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "export")
    write, load = FORMATS[suffix]
    try:
        with _quietly():
            content = write(graph)
            return Exported(content, verify(graph, load(content)))
    except LightningRLError:
        raise
    except Exception as error:
        other = " A .pt2 file can hold more operations." if suffix == ".onnx" else ""
        cause = error.__cause__ or error  # The ONNX exporter wraps it in a page of advice.
        reason = str(cause).strip().partition("\n")[0][:300].rstrip(".") or type(cause).__name__
        raise LightningRLError(f"Cannot export this policy as {suffix}: {reason}.{other}") from error
