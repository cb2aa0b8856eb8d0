# PPO with RND finds a key, a door and a goal that chance hardly ever does. Needs the minigrid extra.
steps: 300_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 256
    entropy_coef: 0.01
data:
  env: MiniGrid-DoorKey-8x8-v0
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 16
  rollout_steps: 128
eval:
  every: 30_000
  episodes: 5
  deterministic: false  # With a partial view, a deterministic policy can walk in circles.
explore:
  bonus: rnd
