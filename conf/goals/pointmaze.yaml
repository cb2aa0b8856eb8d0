# SAC with hindsight steers a ball through a U-shaped maze. Needs the robotics extra.
steps: 50_000
model:
  class_path: SAC
  init_args:
    lr: 1e-3
    gamma: 0.98
    tau: 0.02
    hidden: [64, 64]
    temperature: 0.1
    noise_correlation: 0.9
    normalize_observations: true
data:
  env: gymnasium_robotics:PointMaze_UMaze-v3
  num_envs: 4
  rollout_steps: 4
  warmup_steps: 3000
eval:
  every: 5000
  episodes: 20
goals:
  relabel: future
