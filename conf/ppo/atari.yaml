# PPO for Atari; wants a GPU. Needs the atari extra.
# Unlike in the paper, actions are sticky, a lost life ends no episode, there are 4 epochs in place of 3, the
# value loss has half the weight, and the clip stays constant.
steps: 1e7
model:
  class_path: PPO
  init_args:
    lr: 2.5e-4
    lr_schedule: linear
    epochs: 4
    batch_size: 256
    clip: 0.1
    entropy_coef: 0.01
    normalize_rewards: false
    hidden: []
    frame_stack: 4
data:
  num_envs: 8
  rollout_steps: 128
  env: ALE/Pong-v5
  env_kwargs:
    frameskip: 1  # The wrapper skips frames itself, keeping the brighter of the last two.
  wrappers: [gymnasium.wrappers.AtariPreprocessing]
  reward_clip: 1
eval:
  every: 250_000
  episodes: 4
  max_steps: 27_000
