# PPO with episodic curiosity crosses MiniGrid's four rooms. Needs the minigrid extra.
# The rooms are new in each episode.
steps: 204_800
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 512
    entropy_coef: 0.01
data:
  env: MiniGrid-MultiRoom-N4-S5-v1
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 16
  rollout_steps: 128
eval:
  every: 20_000
  deterministic: false  # With a partial view, a deterministic policy can walk in circles.
explore:
  bonus: episodic
