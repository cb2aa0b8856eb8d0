# PPO in the maze of explore/none, with episodic curiosity. Needs the minigrid extra.
steps: 200_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 512
    entropy_coef: 0.03
data:
  env: LightningRL/Rooms-v0
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 16
  rollout_steps: 128
eval:
  every: 0
coverage:
  enabled: true
explore:
  bonus: episodic
