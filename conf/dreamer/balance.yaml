# DreamerV3 on DeepMind Control's cartpole-balance from joint states, for 50,000 frames. Needs the dmc extra.
# It has the size for CPUs and replays 64 steps per step, where the paper has 12m and 512.
steps: 25_000
model:
  class_path: DreamerV3
  init_args:
    compile: true
data:
  env: shimmy:dm_control/cartpole-balance-v0
  action_repeat: 2
ratio:
  replayed_per_step: 64
eval:
  every: 2500
  episodes: 2
