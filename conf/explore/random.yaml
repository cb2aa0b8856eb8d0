# Random actions in the maze of explore/none. Needs the minigrid extra.
steps: 200_000
model:
  class_path: RandomAgent
data:
  env: LightningRL/Rooms-v0
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 16
  rollout_steps: 128
eval:
  every: 0
coverage:
  enabled: true
