"""The VAE's maths, and the algorithm that trains one on a data set."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback
from PIL import Image
from torch.distributions import Normal, kl_divergence

from lightning_rl import VAE, load_policy
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.networks import VAEDecoder, VAEEncoder
from lightning_rl.functional.gaussians import Gaussian, gaussian_kl, moment_match, set_statistics
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.helpers import command, fit, same_weights
from tests.support.online_vae import BRIEF, encoder_of
from tests.support.ranks import assert_equal_weights
from tests.support.resuming import fit_with
from tests.support.user_code import points

SMALL = "--data.dataset.episodes 10 --model.hidden [8] --model.batch_size 16"


def normal(q):
    return Normal(q.mean, (q.log_var / 2).exp())


def test_the_kl_is_torchs_and_a_sets_gaussian_has_the_moments_of_its_mixture():
    torch.manual_seed(0)
    q = Gaussian(*torch.randn(2, 3, 4, 2))
    matched = moment_match(q)
    torch.testing.assert_close(gaussian_kl(q), kl_divergence(normal(q), Normal(0, 1)).sum(-1))
    torch.testing.assert_close(gaussian_kl(q, matched), kl_divergence(normal(q), normal(matched)).sum(-1))
    draws = Gaussian(*(part.repeat(1, 20_000, 1) for part in q)).sample()
    torch.testing.assert_close(draws.mean(1, keepdim=True), matched.mean, atol=0.03, rtol=0)
    torch.testing.assert_close(draws.var(1, keepdim=True), matched.log_var.exp(), atol=0, rtol=0.03)


def test_set_statistics_have_known_values_and_do_not_reward_shrinking_or_idle_latents():
    torch.manual_seed(0)
    mean = 3 * torch.randn(4000, 1, 1) + torch.randn(4000, 3, 1)
    q = Gaussian(mean, torch.full_like(mean, 2.0).log())
    wanted = pytest.approx({"set_tightness": 0.5 * np.log(1 + 9 / (1 + 2)), "set_spread": 1 / 9}, rel=0.06)
    shrunk = Gaussian(q.mean / 100, q.log_var - 2 * np.log(100))
    padded = Gaussian(*(torch.cat([part, torch.zeros_like(part)], -1) for part in q))
    for variant in (q, shrunk, padded):
        assert {name: float(value) for name, value in set_statistics(variant).items()} == wanted
    unrelated = Gaussian(torch.randn(4000, 3, 1), torch.full_like(mean, -9))
    assert set_statistics(unrelated)["set_tightness"] < 0.02


@pytest.mark.parametrize("shape", [(3, 64, 64), (1, 5, 21), (7,)])
@pytest.mark.parametrize("channels", [None, [], [2, 2, 2, 2]])
def test_the_decoder_mirrors_any_shape(shape, channels):
    encoder = VAEEncoder(shape, 3, channels, [4])
    x = torch.rand(2, *shape)
    assert VAEDecoder(encoder).mean(encoder(x).sample()).shape == x.shape


def test_a_vector_vae_learns_from_a_file_and_beta_follows_its_schedule():
    angle = np.random.default_rng(0).uniform(-1.5, 1.5, 1000)
    arc = 4 * np.stack([np.cos(angle), np.sin(angle)], 1)
    ends = np.arange(1000) % 50 == 49
    np.savez(
        "arc.npz",
        observations=arc,
        next_observations=arc,
        actions=arc[:, :1] / 4,
        rewards=angle,
        terminals=ends,
    )
    run = fit(
        "--model VAE --data.dataset arc.npz --steps 400 --model.latents 1 --model.hidden [16] "
        "--model.lr 2e-2 --model.beta 0.2 --model.beta_fraction 0.5 --log.every 100 --eval.every 400"
    )
    (_, before), (_, after) = read_curve(run.metrics, "holdout/squared_error")
    assert before > 10 and after < 0.3
    betas = [value for _, value in read_curve(run.metrics, "train/beta")]
    assert betas[0] < betas[1] < betas[2] == betas[3] == pytest.approx(0.2)
    z = load_policy(run.path).latents(arc)["observation"]
    assert abs(np.corrcoef(z[:, 0], angle)[0, 1]) > 0.98
    assert Image.open(run.artifacts / "vae" / "step_000000400.png").width > 0


@pytest.mark.heavy
def test_a_resumed_run_equals_an_uninterrupted_one_and_its_pictures_reach_mlflow(tracking_uri):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            trainer.should_stop |= model.clock.step >= 100

    line = f"--config vae/sets {SMALL} --steps 200 --eval.every 100 --log.every 100 --model.beta_fraction 0.9"
    assert fit_with(line, Stop())["status"] == "interrupted"
    resumed, reference = fit(line), RunFolder("reference")
    command(f"fit {line} --run_dir reference")
    assert same_weights(resumed, reference) and points(resumed) == points(reference)
    client, run_id = store.open_client(tracking_uri), reference.read_summary()["mlflow_run_id"]
    pictures = [file.path for file in client.list_artifacts(run_id, "vae")]
    assert pictures == [f"vae/step_{step:09d}.png" for step in (0, 100, 200)]
    assert len(client.get_metric_history(run_id, "holdout/set_tightness")) == 3


def test_a_trained_vae_encodes_alone_and_loads_into_an_agent():
    pictures = "--data.env LightningRL/ReachPictures-v0"
    run = fit(f"--config vae/plain {SMALL} {pictures} --steps 5 --model.latents 16")
    obs, _ = gym.make("LightningRL/ReachPictures-v0").reset(seed=0)
    latents = load_policy(run.path).latents(obs)
    assert {name: z.shape for name, z in latents.items()} == {"observation": (16,), "desired_goal": (16,)}
    assert_equal_weights(encoder_of(VAE.load_from_checkpoint(run.last)), encoder_of(run))
    with pytest.raises(ConfigError, match="A VAE does not act"):
        command("evaluate run")
    agent = fit(f"--config vae/reach-random {BRIEF} --steps 60 --vae.init_from run", "agent")
    assert_equal_weights(encoder_of(agent), encoder_of(run))
    with pytest.raises(ConfigError, match="trained on another shape"):
        scene = "--data.env LightningRL/ReachScene-v0 --goals.relabel null"
        fit(f"--config vae/reach {BRIEF} {scene} --vae.init_from run", "misfit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.set_size 5", "multiple of --model.set_size"),
        ("--model.set_size 1", "set_size must be at least 2"),
        ("--model.frame_stack 2", "no --model.frame_stack"),
        ("--vae.latents 4", "--vae.latents 4 does not apply to --data.dataset"),
        ("--goals.relabel future", "--goals.relabel future does not apply to --data.dataset"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"--config vae/sets {SMALL} {options}")
