# The benchmark's Atari workload: the sizes of ppo/atari. Needs the atari extra.
steps: 6144
model:
  class_path: PPO
  init_args:
    epochs: 4
    batch_size: 256
    clip: 0.1
    entropy_coef: 0.01
    normalize_rewards: false
    hidden: []
    frame_stack: 4
    compile: true
data:
  env: ALE/Pong-v5
  env_kwargs: {frameskip: 1}
  wrappers: [gymnasium.wrappers.AtariPreprocessing]
  num_envs: 8
  rollout_steps: 128
eval:
  every: 0
