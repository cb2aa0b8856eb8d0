"""`export`: write a policy as a file that runs without this package, or register it in MLflow."""

import argparse
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.cli.common.options import RUN_HELP, add_checkpoint_options, checkpoint_name
from lightning_rl.cli.common.parser import Parser
from lightning_rl.cli.common.results import Results, add_result_options, chatter_to_stderr
from lightning_rl.envs.agents.options import as_name
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import store
from lightning_rl.runs.credentials import check_uri
from lightning_rl.runs.folder import write_bytes

if TYPE_CHECKING:
    from lightning_rl.export.graph import PolicyGraph

DEFAULT_OUTPUT = Path("policy.onnx")


def parser() -> Parser:
    parser = Parser(
        "export", "RUN [OPTIONS]", "Your own encoder or policy must be traceable by `torch.export`."
    )
    add = parser.add_argument
    add("run", metavar="RUN", help=RUN_HELP)
    add_checkpoint_options(parser)
    add(
        "--agent",
        metavar="NAME",
        help="the agent or policy to export, if the run learned several; default: the only policy",
    )
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write: `.onnx`, which needs the `export` extra, or `.pt2`, a `torch.export` "
        f"archive; default: `{DEFAULT_OUTPUT}`, or no file with --register",
    )
    add(
        "--register",
        metavar="NAME",
        help="add the policy to MLflow's model registry, as a new version of the model of this name. It "
        "needs the `export` extra; default: not registered",
    )
    add_result_options(parser)
    return parser


def _parse(args: list[str]) -> argparse.Namespace:
    options = parser().parse(args)
    if options.register is None:
        options.output = options.output or DEFAULT_OUTPUT
    elif not re.fullmatch(r"\w[\w .-]*", options.register):
        raise ConfigError(f"--register takes letters, digits, spaces and ._-, unlike {options.register!r}.")
    elif options.mlflow_enabled is False:
        raise ConfigError("--register needs MLflow, which --mlflow.enabled false turns off.")
    if options.output is not None:
        options.output = options.output.expanduser()
        if options.output.suffix not in (".onnx", ".pt2") or options.output.is_dir():
            raise ConfigError(f"--output must be a file ending in .onnx or .pt2, unlike {options.output}.")
    return options


def main(args: list[str]) -> None:
    options = _parse(args)
    results = Results(options, f"export {options.run}", options.run)
    which = checkpoint_name(options.run, options.checkpoint)
    with chatter_to_stderr():
        from lightning_rl.export.formats import export
        from lightning_rl.export.graph import PolicyGraph
        from lightning_rl.runs.loading import build_policy, load_checkpoint

        saved = load_checkpoint(options.run, options.checkpoint or "last", results.uri)
        graph = PolicyGraph(build_policy(saved, options.trust_code, agent=options.agent))
        suffixes = [options.output.suffix] if options.output else []
        exported = {x: export(graph, x) for x in {*suffixes, *([".onnx"] if options.register else [])}}
    about = {"checkpoint": which, "step": saved["step"], "env_steps": saved["env_steps"]}
    about["env"] = saved["config"]["data"].get("env")
    if options.agent is not None:
        about["agent"] = options.agent
    result = about | graph.describe() | {"output": None, "model_uri": None}
    result["max_error"] = max(file.max_error for file in exported.values())
    files = {}
    if options.output:
        content = exported[options.output.suffix].content
        try:
            write_bytes(options.output, content)
        except OSError as error:
            raise ConfigError(f"Cannot write {options.output}: {error.strerror}.") from error
        result["output"] = str(options.output)
        of_agent = "" if options.agent is None else f"{as_name(options.agent) or 'agent'}/"
        files[f"exports/step_{saved['step']:09d}/{of_agent}{options.output.name}"] = content
    try:
        if options.register:
            result["model_uri"] = _register(results, options, graph, exported[".onnx"].content, about)
    except LightningRLError:
        results.enabled = False  # One message about the store is enough.
        raise
    else:
        print(json.dumps(result, indent=2) if options.json else _describe(result, results), flush=True)
    finally:
        if files:
            results.publish(files)


def _register(
    results: Results, options: argparse.Namespace, graph: "PolicyGraph", content: bytes, tags: dict[str, Any]
) -> str:
    from lightning_rl.export.registry import register

    try:
        check_uri(store.registry_uri(results.uri))
        with results.connect() as (client, run_id):
            return register(client, run_id, options.register, graph, content, tags)
    except Exception as error:
        written = f" {options.output} was written." if options.output else ""
        where = store.public(store.registry_uri(results.uri))
        reason = store.describe_error(error, results.uri)
        raise LightningRLError(
            f"Cannot register {options.register} in {where} ({reason}).{written}"
        ) from None  # The cause may repeat a password.


def _describe(result: dict[str, Any], results: Results) -> str:
    lines = [
        f"Exported the checkpoint of step {result['step']:,}. "
        f"It acts like the trained policy (largest error {result['max_error']:.1g})."
    ]
    for heading in ("inputs", "outputs"):
        for index, port in enumerate(result[heading]):
            label = "" if index else f"{heading.capitalize()}:"
            lines.append(f"  {label:<9}{port['name']} {port['dtype']}[{', '.join(map(str, port['shape']))}]")
    if result["output"]:
        lines.append(f"  File:    {result['output']}")
    if result["model_uri"]:
        lines.append(f"  Model:   {result['model_uri']} in {store.public(store.registry_uri(results.uri))}")
    return "\n".join(lines)
