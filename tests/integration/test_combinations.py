"""Every cell of the table in docs/reference/combinations.md, tried through the command line."""

import contextlib
import functools
import itertools
import shlex
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import ConfigError, load_policy
from lightning_rl.backend.ray_cluster import connected
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.runs.folder import RunFolder
from tests.support.anything import OBSERVATIONS, Anything
from tests.support.helpers import fit, same_weights
from tests.support.user_code import points
from tools.combinations import ACTIONS, COLLECTORS, EXTENSIONS, Combination, supported, verdicts

TINY = "--model.hidden [8] --model.batch_size 8"
REPLAYING = "--data.warmup_steps 128 --data.buffer_size 512 --ratio.updates_per_step 0.01"
TRAILS = "--{0}.hidden [8] --{0}.features 4 --{0}.batch_size 8 --{0}.updates_per_step 0.004"
TASKS = "--data.tasks '[{name: a}, {name: b}]'"
MODELS = dict.fromkeys(["DQN", "SAC", "TD3", "AWAC", "IQL", "BC"], TINY) | {
    "PQN": "--model.hidden [8] --model.epochs 1 --model.minibatches 2",
    "TQC": f"{TINY} --model.quantiles 3 --model.dropped 1",
    "CrossQ": f"{TINY} --model.critic_hidden [8] --model.policy_delay 2 --model.renormalize_after 3",
    "FlashSAC": "--model.width 4 --model.critic_width 4 --model.blocks 1 --model.batch_size 8",
    "PPO": "--model.hidden [8] --model.epochs 1",
    "PolicyGradient": "--model.hidden [8] --model.value_steps 1",
    "DreamerV3": "--model.batch_size 2 --model.length 4 --model.horizon 2 --model.deter 8 --model.hidden 8 "
    "--model.latents 2 --model.classes 2 --model.depth 1 --model.bins 5 --report.every 0",
    "Distillation": "--model.hidden [8] --model.epochs 1 --model.teacher teacher",
    "RandomAgent": "--model.repeat 2",
    "Distance": f"{TRAILS.format('model')} --model.near 2 --model.far 3",
    "Locomotion": TRAILS.format("model"),
    "MetaAWAC": f"{TINY} --model.context_size 4 --meta.sizes [] {TASKS}",
    "VAE": f"{TINY} --model.latents 2 --model.channels [2]",
}
DISTANCE = f"--distance.enabled true {TRAILS.format('distance')} --distance.near 2 --distance.far 3"
#: Each extension's options, and a metric that only its work makes other than 0.
ADDED = {
    "icm": ("--explore.bonus icm --explore.hidden [8]", "loss/icm_forward"),
    "rnd": ("--explore.bonus rnd --explore.hidden [8]", "loss/rnd"),
    "episodic": ("--explore.bonus episodic --explore.memory_size 4", "explore/memory"),
    "landmarks": ("--explore.bonus landmarks --explore.memory_size 4", "explore/memory"),
    "ewc": (f"--continual.method ewc --continual.episodes 2 {TASKS}", "loss/penalty"),
    "dm": (f"--continual.method dm --continual.episodes 2 {TASKS}", "loss/penalty"),
    "goals": ("--goals.relabel future", "replay/relabelled_reward"),
    "vae": (
        "--vae.latents 2 --vae.channels [2] --vae.hidden [8] --vae.batch_size 4 --vae.first_updates 2 "
        "--vae.updates 1 --vae.every 700",
        "loss/vae_kl",
    ),
    "distance": (DISTANCE, "loss/distance"),
    "locomotion": (f"--locomotion.enabled true {TRAILS.format('locomotion')}", "loss/locomotion"),
}
#: Starting these takes many seconds.
SLOW = {"ray", "ranks"}
TIERS = [
    pytest.param(COLLECTORS.keys() - SLOW, id="quick"),
    pytest.param(SLOW, id="ray and ranks", marks=pytest.mark.slow),
]


def command_line(combination, observations="nested"):
    algorithm, collector, actions, extensions = combination
    runners, ranks, reads = COLLECTORS[collector]
    words = [
        f"--model {algorithm} {MODELS[algorithm]} --data.env tests.support.anything:Anything",
        f"--data.env_kwargs '{{actions: {actions}, observations: {observations}}}'",
        f"--trainer.devices {ranks} --runners.count {runners.count} --runners.max_lag {runners.max_lag}",
        f"--runners.engine {runners.engine} --eval.every 1e4 {'--eval.episodes 2' * (algorithm != 'VAE')}",
        *(ADDED[name][0] for name in extensions),
    ]
    if reads:
        words.append(f"--data.{reads} '{{episodes: 10}}'")
    if reads == "dataset":
        return " ".join([*words, "--steps 20 --checkpoint.every 10 --log.every 10"])
    words.append(f"--steps 1024 --checkpoint.every 640 --log.every 256 --data.num_envs {8 // ranks}")
    replays = algorithm in ("DQN", "SAC", "TQC", "CrossQ", "FlashSAC", "TD3", "DreamerV3", "AWAC", "IQL")
    return " ".join([*words, "--data.rollout_steps 16", REPLAYING * replays])


@functools.cache
def plan():
    """Few combinations that between them hold every supported pair, the quick ones first."""
    chosen, covered = [], set()
    for slow in (False, True):
        options = {one: one.pairs for one in supported() if (one.collector in SLOW) == slow}
        while options := {one: left for one, pairs in options.items() if (left := pairs - covered)}:
            # Of equals, the one with the least to start.
            best = max(options, key=lambda one: (len(options[one]), one.collector == "local"))
            chosen.append(best)
            covered |= options[best]
    return chosen


def test_the_plan_holds_every_supported_cell():
    assert MODELS.keys() == ALGORITHMS.keys() and ADDED.keys() == EXTENSIONS.keys()
    assert {pair for pair, works in verdicts().items() if works} <= {p for one in plan() for p in one.pairs}


def train_and_resume(combination, observations):
    """Train, copying the folder just after the checkpoint on the way; then resume the copy."""
    line, whole, copy = command_line(combination, observations), RunFolder("whole"), RunFolder("copy")
    if combination.algorithm == "Distillation":
        teacher = command_line(Combination("PPO", "local", combination.actions), observations)
        fit(f"{teacher} --steps 128 --model.recurrent true --model.memory_size 4", "teacher")

    def keep(trainer, model, *args):
        if model.clock.step == (10 if model.clock.offline else 640):
            shutil.copytree(whole.path, copy.path)

    request = read_request(shlex.split(f"--mlflow.enabled false --run_dir whole {line}"))
    summary = fit_command.fit(request, [LambdaCallback(on_train_batch_start=keep)])
    learns = combination.algorithm != "RandomAgent" or bool(combination.extensions)
    assert summary["status"] == "finished" and (summary["updates"] > 0) == learns
    assert all(summary["metrics"][ADDED[name][1]] for name in combination.extensions)

    assert not same_weights(copy, whole) or not learns
    assert same_weights(fit(line, "copy"), whole) and points(copy) == points(whole)
    if combination.algorithm != "VAE":
        env = Anything(combination.actions, observations)
        seen, info = env.reset(seed=0)
        env.step(load_policy("copy").predict(seen, action_masks=info.get("action_mask"))[0])


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("collectors", TIERS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_supported_pairings_train_and_resume_exactly(algorithm, collectors, subtests, tmp_path):
    mine = [one for one in plan() if one.algorithm == algorithm and one.collector in collectors]
    if not mine:
        pytest.skip("The table has no such pairing.")
    with connected(cpus=4) if any(one.collector == "ray" for one in mine) else contextlib.nullcontext():
        for number, (one, observations) in enumerate(zip(mine, itertools.cycle(OBSERVATIONS))):
            (folder := tmp_path / str(number)).mkdir()
            with subtests.test(str(one)), contextlib.chdir(folder):
                train_and_resume(one, "nested" if "goals" in one.extensions else observations)


def with_pair(pair):
    """A combination that holds the pair, and is as near to a supported one as can be."""
    kinds = [[name for name in kind if name in pair] or kind for kind in (ALGORITHMS, COLLECTORS, ACTIONS)]
    extensions = tuple(name for name in EXTENSIONS if name in pair)
    candidates = (Combination(*parts, extensions) for parts in itertools.product(*kinds))
    return min(candidates, key=lambda one: sum(not verdicts().get(cell, True) for cell in one.pairs))


@pytest.mark.heavy
@pytest.mark.parametrize("collectors", TIERS)
def test_the_other_pairings_are_refused_by_name(collectors, subtests):
    named = {"goals": "goals", "vae": "vae", "dataset": "--data.dataset", "prefill": "--data.prefill"}
    named |= dict.fromkeys(["runners", "async", "ray"], "--runners.") | {"ranks": "ranks"}
    named |= {name: str(space) for name, space in ACTIONS.items()}
    refused = {pair: with_pair(pair) for pair, works in verdicts().items() if not works}
    for pair, one in refused.items():
        if one.collector in collectors:
            with subtests.test(str(one)):
                with pytest.raises(ConfigError) as caught:
                    fit(command_line(one))
                message, parts = str(caught.value), [*one[:3], *one.extensions]
                mentioned = {name for name in parts if named.get(name, name) in message}
                # An algorithm that only reads data sets refuses every collector for that one reason.
                assert mentioned & pair and len(mentioned) > ("learns from a data set" not in message), (
                    message
                )
                assert not Path("run").exists()
