# DreamerV3 catches a ball from 16 × 16 pixels. Chance scores about 2.4, and the best play 6.
steps: 20_000
model:
  class_path: DreamerV3
  init_args:
    lr: 3e-3
    entropy_coef: 3e-3
    compile: true
data:
  env: LightningRL/Catch-v0
ratio:
  replayed_per_step: 64
eval:
  every: 1000
  episodes: 20
solved:
  at: 5
  by: evaluation
