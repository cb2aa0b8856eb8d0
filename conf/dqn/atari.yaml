# Double, dueling, 3-step DQN for Atari; wants a GPU. Needs the atari extra.
steps: 1e7
model:
  class_path: DQN
  init_args:
    lr: 1e-4
    batch_size: 32
    target_every: 2000
    epsilon_end: 0.01
    hidden: []
    frame_stack: 4
data:
  rollout_steps: 4
  warmup_steps: 20_000
  buffer_size: 250_000
  env: ALE/Pong-v5
  env_kwargs:
    frameskip: 1  # The wrapper skips frames itself, keeping the brighter of the last two.
  wrappers: [gymnasium.wrappers.AtariPreprocessing]
  reward_clip: 1
eval:
  every: 250_000
  episodes: 4
  max_steps: 27_000
