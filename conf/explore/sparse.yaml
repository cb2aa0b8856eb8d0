# A bonus leads PPO to a goal six doorways away, which it misses without one. Needs the minigrid extra.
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
  env_kwargs:
    goal: 6
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 16
  rollout_steps: 128
eval:
  deterministic: false  # With a partial view, a deterministic policy can walk in circles.
solved:
  at: 0.7
coverage:
  enabled: true
explore:
  bonus: episodic
