"""Putting an ONNX policy in MLflow's model registry."""

import importlib.metadata
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.export.graph import PolicyGraph, Port
from lightning_rl.runs.link import REGISTERED

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.types import Schema

# Named here, since MLflow would find them by loading the model in a new process.
REQUIREMENTS = ("mlflow", "numpy", "onnx", "onnxruntime")


def _schema(ports: Sequence[Port], named: bool) -> "Schema":
    from mlflow.types import Schema, TensorSpec

    return Schema([TensorSpec(x.dtype, (-1, *x.shape), x.name if named else None) for x in ports])


def register(
    client: "MlflowClient", run_id: str, name: str, graph: PolicyGraph, content: bytes, tags: dict[str, Any]
) -> str:
    """Add a version of the registered model `name`, kept among the run's artifacts. Returns its URI."""
    import mlflow.onnx
    import onnx
    from mlflow.exceptions import MlflowException
    from mlflow.models import ModelSignature

    # MLflow takes a bare array only for an input with no name.
    signature = ModelSignature(_schema(graph.inputs, len(graph.inputs) > 1), _schema(graph.outputs, True))
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # Its own, so that a later export cannot change this version.
    place = f"{REGISTERED}/{uuid.uuid4().hex[:12]}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "model"))
        mlflow.onnx.save_model(
            onnx.load_from_string(content),
            folder,
            signature=signature,
            pip_requirements=[
                f"{package}=={importlib.metadata.version(package)}" for package in REQUIREMENTS
            ],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        client.log_artifacts(run_id, folder, place)
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    version = client.create_model_version(name, source, run_id, {key: str(x) for key, x in tags.items()})
    return f"models:/{name}/{version.version}"
