# DreamerV3 for DeepMind Control from joint states, with its authors' present defaults.
# The paper's scores came from others: size 12m, 512 steps replayed per step, and action repeat 2.
# NOT REPRODUCED: no full run has been made. Wants a GPU (--trainer.accelerator gpu). Needs the envpool extra.
steps: 1_100_000
model:
  class_path: DreamerV3
  init_args:
    size: 1m
data:
  env: WalkerWalk-v1
  vectorization: envpool
  num_envs: 16
  rollout_steps: 1
  buffer_size: 1_200_000  # The whole run.
ratio:
  replayed_per_step: 1024
eval:
  every: 50_000
  deterministic: false
