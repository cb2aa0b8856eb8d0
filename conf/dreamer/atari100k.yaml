# DreamerV3's published settings for Atari 100k. NOT REPRODUCED: no full run has been made.
# Wants a GPU. Needs the atari extra.
steps: 100_000
model:
  class_path: DreamerV3
  init_args:
    size: 200m
data:
  env: ALE/Pong-v5
  env_kwargs:
    frameskip: 1
    repeat_action_probability: 0.0
  wrappers:
    - gymnasium.wrappers.AtariPreprocessing: {screen_size: 64, grayscale_obs: false}
  num_envs: 1
  rollout_steps: 4
  buffer_size: 110_000  # The whole run.
ratio:
  replayed_per_step: 256
eval:
  every: 10_000
  deterministic: false
  max_steps: 27_000
checkpoint:
  every_seconds: 900
