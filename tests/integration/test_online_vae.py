"""The VAE as an extension, and latent goals."""

import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

from lightning_rl import DQN, PPO, SAC, TD3, Goals, OnlineVAE, evaluate_policy, load_policy
from lightning_rl.data.collect.runners import Runners
from lightning_rl.envs.builtin.reach import Reach
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.preprocess import latent_key
from tests.support.goals import Spy
from tests.support.helpers import Watch, command, fit, same_weights, train, weights
from tests.support.online_vae import BRIEF, encoder_of
from tests.support.ranks import assert_equal_weights, on_two_ranks
from tests.support.resuming import stop_at
from tests.support.user_code import points

PICTURES = "LightningRL/ReachPictures-v0"
GOAL = latent_key("desired_goal")
LINE = f"--config vae/reach {BRIEF}"
DATA = {"num_envs": 2, "rollout_steps": 10, "warmup_steps": 40}


def small_vae(**options):
    sizes = {"latents": 3, "channels": [4], "hidden": [8], "batch_size": 16}
    return OnlineVAE(**sizes | {"first_updates": 3, "updates": 2, "every": 40} | options)


@pytest.mark.parametrize(
    ("algorithm", "env"), [(SAC, PICTURES), (TD3, PICTURES), (DQN, "LightningRL/Catch-v0")]
)
def test_the_encoder_changes_on_its_schedule_and_never_by_the_agent(algorithm, env):
    model, seen = algorithm(hidden=[8], batch_size=8), []
    watch = Watch(dict.fromkeys(range(1, 7), lambda _: seen.append(encoder_of(model))))
    trainer = train(model, env, 120, [small_vae(every=80), watch], **DATA)
    moved = [any(not torch.equal(a[k], b[k]) for k in a) for a, b in itertools.pairwise(seen)]
    assert moved == [True, False, True, False, False]  # At steps 40 and 80.
    assert model.extensions["vae"].optimizers[0].count == 5 and model.clock.updates in (20, 80)
    assert {frames.dtype for frames in trainer.datamodule.replay.frames.ring.columns.values()} == {
        torch.uint8
    }


@pytest.mark.parametrize(("stack", "n_step"), [(1, 1), (2, 2)])
def test_latent_goals_are_kept_imagined_or_reached_and_pay_minus_the_distance(stack, n_step):
    model = TD3(hidden=[4], batch_size=200, gamma=0.5, frame_stack=stack, n_step=n_step)
    spy = model.extensions["spy"] = Spy()
    data = {"num_envs": 1, "rollout_steps": 60, "warmup_steps": 55}
    trainer = train(model, PICTURES, 60, [Goals(), small_vae()], **data)
    stage, replay = model.policy.preprocess, trainer.datamodule.replay
    everything = replay.gather(np.arange(60), single=True).next_obs["observation"]
    path = stage.embed("observation", everything).view(60, stack, 3)[:, -1]
    kinds, imagined = [], []
    for (batch, raw, _), times in zip(spy.seen, spy.rows, strict=True):
        # What the networks are given is what the policy makes of the raw images when it acts.
        for mine, theirs in ((batch.obs, raw.obs), (batch.next_obs, raw.next_obs)):
            torch.testing.assert_close(stage(mine)["observation"], stage(theirs)["observation"])
        assert torch.equal(batch.obs[GOAL], batch.next_obs[GOAL])
        goals, own = (stage(obs)["desired_goal"][:, -3:] for obs in (batch.obs, raw.obs))
        for goal, original, time, reward in zip(goals, own, times, batch.reward, strict=True):
            future = path[time : time // 20 * 20 + 20]
            distance = (future - goal).norm(dim=1)
            kinds.append(0 if (goal - original).norm() < 1e-3 else 2 if distance.min() < 1e-3 else 1)
            imagined += [goal] * (kinds[-1] == 1)
            assert float(reward) == pytest.approx(
                -sum(0.5**k * d for k, d in enumerate(distance[:n_step].tolist())), abs=2e-3
            )
    assert np.bincount(kinds) / len(kinds) == pytest.approx([0.2, 0.5, 0.3], abs=0.05)
    # The latents are standardised, and the prior fits them.
    assert path.var(0).sum() == pytest.approx(1, abs=0.3) and path.mean(0).norm() < 0.3
    torch.testing.assert_close(torch.stack(imagined).std(0), path.std(0), rtol=0.3, atol=0)


def test_retraining_waits_for_an_emptied_replay_to_fill():
    model, counts = SAC(hidden=[8], batch_size=8), []

    def note(trainer):
        counts.append(int(model.extensions["vae"].optimizers[0].count))
        if len(counts) == 3:
            trainer.datamodule.empty_replay()

    train(model, PICTURES, 100, [small_vae(), Watch(dict.fromkeys(range(1, 6), note))], **DATA)
    assert counts == [0, 3, 3, 3, 5]  # It was due at step 80.


def test_a_resumed_run_equals_an_uninterrupted_one():
    for step in (20, 60, 80):  # Before the first training, between two, and at one.
        stop_at(step, LINE)
    with pytest.raises(ConfigError, match=r"cannot change --vae\.latents"):
        fit(f"{LINE} --vae.latents 3")
    resumed, reference = fit(LINE), fit(LINE, "reference")
    assert same_weights(resumed, reference) and points(resumed) == points(reference)
    pictures = sorted(path.name for path in (resumed.artifacts / "vae").iterdir())
    assert pictures == [f"step_{step:09d}.png" for step in (40, 80, 120)]


@pytest.mark.heavy
def test_the_policy_stands_alone_and_its_vae_loads_into_another_run():
    run = fit(f"{LINE} --vae.channels [4] --model.frame_stack 2")
    policy, env = load_policy(run.path), gym.make(PICTURES)
    assert_equal_weights(encoder_of(SAC.load_from_checkpoint(run.last)), encoder_of(run))
    assert len(evaluate_policy(policy, PICTURES, 2)) == 2
    command("export run --output policy.onnx")
    obs, _ = env.reset(seed=0)
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {f"observation_{name}": image[None] for name, image in obs.items()}
    inputs |= {f"state_frames_{name}": 0 * image[None, None] for name, image in obs.items()}
    action = session.run(None, inputs | {"episode_start": np.array([True])})[0]
    np.testing.assert_allclose(action[0], policy.predict(obs)[0], atol=1e-4)

    taken = "--vae.init_from run --vae.frozen true --seed 1"
    assert_equal_weights(encoder_of(fit(f"{LINE} {taken} --vae.channels [4]", "next")), encoder_of(run))
    with pytest.raises(ConfigError, match=r"does not fit. Pass --vae.channels '\[4\]'"):
        fit(f"{LINE} {taken}", "misfit")


@pytest.mark.usefixtures("quick_workers")
def test_a_runner_acts_on_the_learners_latest_encoder():
    model, matches = TD3(hidden=[8], batch_size=8, exploration_noise=0), []

    class Compare(Watch):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            obs = {name: part[0] for name, part in batch.rollout.obs.items()}
            action, _ = model.policy.act(obs, {}, batch.rollout.first[0], True)
            matches.append(torch.allclose(action, batch.rollout.action[0], atol=1e-5))

    train(model, PICTURES, 100, [small_vae(), Goals(), Compare()], runners=Runners(count=1), **DATA)
    assert matches == [False, False, True, True, True]  # The warm-up is random.


def reach(trainer):
    model = SAC(hidden=[8], batch_size=8)
    train(model, PICTURES, 80, [small_vae(), Goals()], trainer=trainer, **DATA | {"rollout_steps": 5})
    return model.state_dict()


def test_ranks_share_one_vae():
    first, second = on_two_ranks(reach)
    assert_equal_weights(first, second)
    assert first["policy.preprocess.scale"] != 1


def two_cameras():
    space = gym.spaces.Dict(
        {name: gym.spaces.Box(0, 255, (n, n), np.uint8) for name, n in (("a", 8), ("b", 9))}
    )
    blank = {name: part.low for name, part in space.items()}
    return gym.wrappers.TransformObservation(Reach(), lambda _: blank, space)


def test_images_that_are_left_out_go_to_the_usual_encoder_and_a_blank_one_is_no_trouble():
    model = SAC(hidden=[8], batch_size=8)
    train(model, two_cameras, 60, [small_vae(keys=["b"])], **DATA)
    assert model.policy.encoder.images == ["a"] and model.policy.encoder.vectors == ["b"]
    assert model.clock.updates == 20 and model.policy.preprocess.scale == 1


@pytest.mark.parametrize(
    ("model", "env", "options", "message"),
    [
        (PPO, PICTURES, {}, "--vae.latents cannot extend PPO: it needs a replay of transitions"),
        (SAC, "LightningRL/Reach-v0", {}, "has no image. Choose the VAE's `keys` among: observation"),
        (SAC, two_cameras, {}, r"one shape.*a \(1, 8, 8\), b \(1, 9, 9\)"),
        (SAC, PICTURES, {"keys": ["observatoin"]}, "Did you mean observation"),
        (SAC, PICTURES, {"keys": ["desired_goal"]}, "--vae.keys to name both"),
        (SAC, PICTURES, {"latents": 0}, "--vae.latents must be at least 1"),
    ],
)
def test_bad_pairings_are_refused(model, env, options, message):
    with pytest.raises(ConfigError, match=message):
        train(model(), env, 32, [small_vae(**options), Goals() if env == PICTURES else Watch()])


def test_the_baseline_keeps_its_first_encoder():
    line = f"--config vae/reach-random {BRIEF}"
    before = encoder_of(fit(f"{line} --steps 20", "first"))
    assert_equal_weights(encoder_of(run := fit(line)), before)
    assert weights(run)["policy.preprocess.scale"] != 1
