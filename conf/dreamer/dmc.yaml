# DreamerV3's published settings for DeepMind Control from joint states. NOT REPRODUCED: no full run has
# been made. Wants a GPU (--trainer.accelerator gpu). Needs the envpool extra.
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
